"""A directory of concepts on one loaded model, resumable and shared among ranks."""
