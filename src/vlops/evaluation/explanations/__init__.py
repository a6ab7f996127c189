"""NLX-GPT's evaluations of explanations, which need other models as judges, and so torch."""
