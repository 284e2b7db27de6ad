"""Which tokens each step computes, and the pages that hold them. No torch."""
