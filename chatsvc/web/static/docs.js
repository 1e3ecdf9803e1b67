// Requests go to where this page came from, which may be under a sub-path.
const servers = [{ url: new URL(".", location.href).href.replace(/\/$/, "") }];

// By default, Swagger UI sends the document's address to a validator on the internet.
fetch("openapi.json")
  .then((response) => response.json())
  .then((spec) => SwaggerUIBundle({ spec: { ...spec, servers }, dom_id: "#docs", validatorUrl: null }));
