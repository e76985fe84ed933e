"""Text for the generate command: a publisher's files, and the rules that they set."""
