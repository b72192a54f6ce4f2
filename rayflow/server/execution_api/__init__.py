"""The Task Execution API, which attempts and triggers call."""
