import { models } from "./models.js";

const SHOWN_LABELS = 5;
const [form, text, run, status, answers] = ["form", "#text", "#run", "#status", "#answers"].map((selector) =>
  document.querySelector(selector),
);

// Strings among the children become text nodes, so nothing that a user typed is read as markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) made.append(child);
  return made;
}

function say(state, message) {
  status.dataset.state = state;
  status.textContent = message;
}

function labelled({ labels, ranked, truncated }) {
  const bars = ranked.slice(0, SHOWN_LABELS).map(({ label, score }) => {
    const bar = element("meter", { value: score, ariaLabel: label });
    return element("li", {}, element("bdi", {}, label), bar, element("data", { value: score }, score.toFixed(3)));
  });
  const note = truncated ? " (only the start of the text was read)" : "";
  return [element("p", {}, "Answer: ", element("strong", {}, labels.join(", ") || "no label"), note), element("ol", {}, bars)];
}

function marked({ entities }, typed) {
  const parts = entities.flatMap(({ type, start, end }, at) => [
    typed.slice(entities[at - 1]?.end ?? 0, start),
    element("mark", {}, element("span", {}, typed.slice(start, end)), element("small", {}, type)),
  ]);
  const shown = element("p", { className: "marked", dir: "auto" }, parts, typed.slice(entities.at(-1)?.end ?? 0));
  return entities.length ? [shown] : [element("p", {}, "No entities.")];
}

async function answer() {
  const typed = text.value;
  say("running", "Running…");
  const began = performance.now();
  const sections = [];
  for (const model of await models) {
    const found = await model.answer(typed);
    const title = element("h2", {}, model.settings.name);
    sections.push(element("section", {}, title, found.entities ? marked(found, typed) : labelled(found)));
  }
  answers.replaceChildren(...sections);
  say("done", `${Math.round(performance.now() - began)} ms`);
}

const fail = (error) => say("failed", `It failed: ${error.message ?? "a file of the page could not be loaded"}`);

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!run.disabled) answer().catch(fail);
});
text.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
models.then(() => {
  run.disabled = false;
  say("ready", "Type a text, then press Run or Ctrl+Enter.");
}, fail);
