"""The decoding loop and its scheduler. It works on lists and arrays, and touches no tensor."""
