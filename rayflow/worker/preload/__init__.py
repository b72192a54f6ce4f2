"""Which libraries a template imports ahead of the attempts that it forks."""
