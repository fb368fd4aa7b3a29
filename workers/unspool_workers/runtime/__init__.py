"""What every unspool process needs: errors, logs, a clean stop and a watchdog."""
