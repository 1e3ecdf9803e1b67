"""AG-UI, the protocol of CopilotKit and other agent frontends."""
