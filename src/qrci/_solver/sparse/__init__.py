"""The exact fit for mostly indicator columns: elimination, interior point, crossover."""
