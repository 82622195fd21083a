"""One call as its caller sees it: the checked request, the forms of a method, the future, and its reports."""
