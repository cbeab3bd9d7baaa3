"""Estimators for raw tables: frames → columns → features → networks → predictions."""
