"""The folders that analyses write."""
