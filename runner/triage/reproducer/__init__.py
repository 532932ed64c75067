"""A folder that shows a finding without this product."""
