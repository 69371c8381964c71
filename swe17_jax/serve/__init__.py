"""`swe17 serve`: a model, or a run as it trains, behind OpenAI's and Anthropic's APIs."""
