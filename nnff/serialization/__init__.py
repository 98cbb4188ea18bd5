"""What is stored under which key, and migrations from earlier format versions."""
