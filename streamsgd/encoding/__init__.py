"""Files and messages to tables, and tables to examples."""
