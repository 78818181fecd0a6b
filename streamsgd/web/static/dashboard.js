// Asks the server for its state every second, and shows the view that fits the answer.

import { byId, fill } from "./dom.js";
import { EARLY_PANELS, isFile, PANELS } from "./panels.js";
import { drawPictures } from "./pictures.js";
import { drawTerms } from "./terms.js";

const REFRESH_MS = 1000;
const TIMEOUT_MS = 15000;
const main = document.querySelector("main");

let state = null;
let showAllTerms = false;
let showAllPictures = false;

function show(view) {
  for (const other of [main, byId("waiting"), byId("login")]) other.hidden = other !== view;
}

function showLink(text, tone, problem) {
  fill("link", text);
  fill("problem", problem ?? "");
  byId("link").className = `pill ${tone}`;
  byId("problem").hidden = !problem;
}

function draw() {
  if (!state) return;
  document.title = `${state.name} · streamsgd`;
  document.body.classList.toggle("from-file", isFile(state));
  fill("name", state.name);
  fill("start", `streamsgd learn --topic ${state.name} --target COLUMN`);
  show(state.model || state.waiting ? main : byId("waiting"));
  main.classList.toggle("unlearned", !state.model);
  for (const panel of EARLY_PANELS) panel(state);
  if (!state.model) return;
  for (const panel of PANELS) panel(state);
  drawPictures(state.model, showAllPictures);
  drawTerms(state.model, showAllTerms);
}

function askForToken(wasRefused) {
  state = null;
  if (wasRefused) fill("login-hint", "That is not the server's token.");
  showLink("locked", "");
  show(byId("login"));
}

async function refresh() {
  const token = sessionStorage.getItem("token");
  let fresh;
  let problem = "The server does not answer.";
  try {
    const response = await fetch("dashboard.json", {
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    if (response.status === 401) return askForToken(Boolean(token));
    if (!response.ok) {
      problem = `The server answers with status ${response.status}.`;
      throw new Error(problem);
    }
    fresh = await response.json();
  } catch {
    document.body.classList.add("stale");
    return showLink("disconnected", "bad", `${problem} This page keeps trying.`);
  }
  state = fresh;
  document.body.classList.remove("stale");
  if (isFile(state)) showLink("from a file", "");
  else if (!state.kafka_reachable)
    showLink("no Kafka", "warn", state.problem ?? "Kafka does not answer.");
  else if (state.problem) showLink("not updating", "warn", state.problem);
  else showLink("live", "good");
  draw();
}

async function keepRefreshing() {
  try {
    if (!document.hidden && byId("login").hidden) await refresh();
  } finally {
    setTimeout(keepRefreshing, REFRESH_MS);
  }
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value);
  refresh();
};
byId("more").onclick = () => {
  showAllTerms = !showAllTerms;
  draw();
};
byId("more-pictures").onclick = () => {
  showAllPictures = !showAllPictures;
  draw();
};
byId("search").oninput = draw;
window.onresize = draw;
keepRefreshing();
