"""The fleet, the dashboard and the MCP server. Each parses a request, calls the layers below, and answers."""
