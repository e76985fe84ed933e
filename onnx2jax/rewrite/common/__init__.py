"""The rewrites that suit every target, and what the rewrites of several targets share."""
