"""Device code: the C++ helpers, the TIR that calls them, conversions and packed arithmetic."""
