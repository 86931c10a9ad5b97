"""Seeded random traffic on a whole engine, judged by transformers in fp32."""
