"""Mixed precision: master weights, storage formats and loss scaling."""
