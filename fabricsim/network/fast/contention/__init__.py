"""Operations that meet on links: what they do to each other comes from packet runs of them together."""
