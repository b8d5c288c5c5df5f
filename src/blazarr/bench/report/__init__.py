"""Showing results: tables and charts as plain values, drawn on a terminal, in a page or as SVG."""
