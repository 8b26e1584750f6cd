"""The sessions routes: the library's verbs over HTTP."""
