// The OpenAPI document as a page, on which each route can be tried.

import { byId, element, fill } from "./dom.js";

const api = await (await fetch("openapi.json")).json();

function listing(title, entries) {
  const rows = entries.flatMap(([name, text]) => [
    element("dt", "", name),
    element("dd", "", text),
  ]);
  return rows.length ? [element("h3", "", title), element("dl", "", ...rows)] : [];
}

function fieldsOf(response) {
  const name = response.content["application/json"]?.schema.$ref?.split("/").at(-1);
  const fields = Object.entries(api.components.schemas[name]?.properties ?? {});
  return fields.map(([field, schema]) => [field, schema.description ?? typeOf(schema)]);
}

const typeOf = (schema) => schema.anyOf?.map(typeOf).join(" or ") ?? schema.type ?? "object";

function trial(method, path, { requestBody }) {
  const example = requestBody?.content["application/json"].schema.oneOf[0].examples[0];
  const body = example && element("textarea", "", JSON.stringify(example));
  body?.setAttribute("aria-label", "Request body");
  const [button, result] = [element("button", "", "Try it"), element("pre", "")];
  button.onclick = async () => {
    const token = byId("token").value;
    const headers = {
      "Content-Type": "application/json",
      ...(token && { Authorization: `Bearer ${token}` }),
    };
    try {
      const response = await fetch(`.${path}`, { method, headers, body: body?.value });
      result.textContent = `${response.status}\n${await response.text()}`;
    } catch (error) {
      result.textContent = error.message;
    }
  };
  return [body ?? "", button, result];
}

function route(method, path, operation) {
  const { 200: success, ...refusals } = operation.responses;
  return element(
    "section",
    "card",
    element("h2", "", element("span", "pill busy", method), element("code", "", path)),
    element("p", "", operation.description),
    ...listing(
      "Query",
      (operation.parameters ?? []).map((p) => [p.name, p.description]),
    ),
    ...listing("Answer", fieldsOf(success)),
    ...listing(
      "Refusals",
      Object.entries(refusals).map(([code, r]) => [code, r.description]),
    ),
    ...trial(method, path, operation),
  );
}

byId("access").hidden = !api.components.securitySchemes;
byId("access").onsubmit = (event) => event.preventDefault();
byId("token").value = sessionStorage.getItem("token") ?? "";
fill(
  "routes",
  ...Object.entries(api.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) =>
      route(method.toUpperCase(), path, operation),
    ),
  ),
);
