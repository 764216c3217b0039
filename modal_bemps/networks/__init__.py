"""skorch and transformers: encoders, the feature cache, training and dropout masks."""
