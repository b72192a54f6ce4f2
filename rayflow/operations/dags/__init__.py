"""Reading and pausing DAGs, their code and their upcoming runs, and taking in code that is sent through the API."""
