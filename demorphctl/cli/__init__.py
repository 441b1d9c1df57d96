"""The command line. It parses arguments, calls one library function and prints the result."""
