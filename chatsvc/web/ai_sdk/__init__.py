"""The AI SDK's UI message protocol, under `/api/v1/ai-sdk`."""
