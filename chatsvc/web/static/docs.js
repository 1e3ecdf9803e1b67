// By default, Swagger UI sends the document's address to a validator on the internet.
SwaggerUIBundle({ url: "/openapi.json", dom_id: "#docs", validatorUrl: null });
