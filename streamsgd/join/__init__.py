"""Rows joined to labels that come later, in a log of their own. docs/labels.md has the rule."""
