"""What calls, tables and the service cost the host."""
