"""A plug-in that steers each request in unmodified vLLM."""
