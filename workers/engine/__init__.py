"""On a replica's first rank, the engine core joins the scheduler to the model runner."""
