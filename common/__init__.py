"""What every trainer shares. docs/design.md gives the order in which its folders may import."""
