"""GLM-5.3-Flash's indexer selects pools of tokens. Its attention is the sparse kind's."""
