"""The API server: the REST API, the web UI and the Task Execution API. All its queries go through `operations`."""
