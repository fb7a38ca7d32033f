"""What ops, variants and backends provide, and the values that pass between them."""
