"""A local Gradio page that chats with the plain and the steered model side by side."""
