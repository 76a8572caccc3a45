// Everything that a user or a model wrote enters the page as a text node, never as markup.

const MOST_BARS = 20;
const MOST_TOKENS = 512;
const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// `rows` have a name and a value, and may have a share of the bar, if that is not the value.
function bars(rows) {
  const items = rows.toSorted((a, b) => b.value - a.value).slice(0, MOST_BARS).map(({ name, value, share, chosen }) => {
    const bar = element("span", { className: "bar" });
    bar.style.setProperty("--share", `${100 * Math.max(share ?? value, 0)}%`);
    const parts = [element("bdi", {}, name), element("data", { value }, value.toFixed(3)), bar];
    return element("li", { className: chosen ? "chosen" : "" }, ...parts);
  });
  const more = rows.length > MOST_BARS ? [element("small", {}, `and ${rows.length - MOST_BARS} more`)] : [];
  return element("div", {}, element("ol", { className: "bars" }, ...items), ...more);
}

// Offsets count code points, where a JavaScript string counts UTF-16 units.
function marked(text, spans) {
  const points = [...text];
  const kinds = [...new Set(spans.map((span) => span.kind))];
  const shown = element("p", { className: "marked", dir: "auto" });
  let at = 0;
  for (const { start, end, kind, score } of spans) {
    const mark = element("mark", { title: score.toFixed(3) }, points.slice(start, end).join(""));
    if (kind) mark.append(element("small", {}, kind));
    mark.style.setProperty("--hue", 45 + 137 * kinds.indexOf(kind));
    shown.append(points.slice(at, start).join(""), mark);
    at = end;
  }
  shown.append(points.slice(at).join(""));
  return shown;
}

const line = (text) => element("p", {}, text);
const range = (count) => [...Array(count).keys()];
const linesOf = (text) => text.split("\n").filter((each) => each.trim());
const dot = (a, b) => a.reduce((sum, value, at) => sum + value * b[at], 0);
const vector = (values) => `${values.length} numbers: ${values.slice(0, 6).map((each) => each.toFixed(3)).join(", ")}, …`;

// For a model that reads a text, a pair, or either.
const textOrPair = {
  fields: ({ pairs }) => [
    { name: "text", label: "Text" },
    ...(pairs === false ? [] : [{ name: "text_pair", label: "Second text", optional: !pairs }]),
  ],
  request: ({ text, text_pair }, { pairs }) =>
    text_pair ? { ...(pairs ? {} : { signature_name: "pairs" }), instances: [{ text, text_pair }] } : { instances: [text] },
};
const oneText = { fields: () => [{ name: "text", label: "Text" }], request: ({ text }) => ({ instances: [text] }) };
const labelBars = (labels, { probabilities }, chosen) =>
  bars(labels.map((name, at) => ({ name, value: probabilities[at], chosen: chosen.includes(name) })));

// A task's fields, its request to `:predict`, and what shows the predictions.
const TASKS = {
  classify: {
    ...textOrPair,
    show: ([row], _, { labels }) => [...(labels.includes(row.label) ? [] : [line(row.label)]), labelBars(labels, row, [row.label])],
  },
  multi_label: {
    ...textOrPair,
    show: ([row], _, { labels }) => [
      ...(row.count ? [] : [line("No label reaches its threshold.")]),
      labelBars(labels, row, row.labels.slice(0, row.count)),
    ],
  },
  regress: {
    fields: ({ pairs }) => [
      { name: "text", label: pairs ? "Query, or first text" : "Text" },
      ...(pairs === false ? [] : [{ name: "others", label: "Texts to rank, one on each line", optional: !pairs }]),
    ],
    request: ({ text, others }, { pairs }) =>
      others
        ? { ...(pairs ? {} : { signature_name: "pairs" }), instances: linesOf(others).map((text_pair) => ({ text, text_pair })) }
        : { instances: [text] },
    show(rows, { others }) {
      if (!others) return [line(`Score: ${Number(rows[0].score.toPrecision(5))}`)];
      const scores = rows.map((row) => row.score);
      const [low, high] = [Math.min(0, ...scores), Math.max(1, ...scores)];
      return [bars(linesOf(others).map((name, at) => ({ name, value: scores[at], share: (scores[at] - low) / (high - low) })))];
    },
  },
  tag: {
    ...oneText,
    show: ([row], { text }) => [
      ...(row.count ? [] : [line("No entities were found.")]),
      marked(text, range(row.count).map((at) => ({ start: row.start[at], end: row.end[at], kind: row.type[at], score: row.score[at] }))),
    ],
  },
  qa: {
    fields: () => [{ name: "question", label: "Question" }, { name: "context", label: "Context" }],
    request: (values) => ({ instances: [values] }),
    show: ([row], { context }) =>
      row.answer
        ? [bars([{ name: row.answer, value: row.score, chosen: true }]), marked(context, [row])]
        : [line("The context does not answer this question.")],
  },
  choice: {
    fields: () => [{ name: "context", label: "Context" }, { name: "choices", label: "Choices, one on each line" }],
    request: ({ context, choices }) => ({ instances: [{ context, choices: linesOf(choices), choice_count: linesOf(choices).length }] }),
    show: ([row], { choices }) => [
      bars(linesOf(choices).map((name, at) => ({ name, value: row.probabilities[at], chosen: at === row.choice }))),
    ],
  },
  embed: {
    fields: () => [{ name: "text", label: "Text" }, { name: "others", label: "Texts to compare it with, one on each line", optional: true }],
    request: ({ text, others }) => ({ instances: [text, ...linesOf(others ?? "")] }),
    show(rows, { others }) {
      const [first, ...rest] = rows.map((row) => row.embedding);
      const cosine = (other) => dot(first, other) / Math.sqrt(dot(first, first) * dot(other, other));
      if (!others) return [line(vector(first))];
      return [line("Cosine similarity"), bars(linesOf(others).map((name, at) => ({ name, value: cosine(rest[at]) })))];
    },
  },
  features: {
    ...oneText,
    show: ([row]) => range(Math.min(row.count, MOST_TOKENS)).map((at) =>
      element("p", {}, element("b", {}, row.words[at]), " ", element("small", {}, vector(row.features[at])))),
  },
  fill_mask: {
    ...oneText,
    fields: () => [{ name: "text", label: "Text, with [MASK] for each missing word" }],
    show: ([row]) =>
      row.count
        ? range(row.count).flatMap((mask) => [
            line(`Mask ${mask + 1}`),
            bars(row.tokens[mask].map((name, at) => ({ name, value: row.scores[mask][at], chosen: !at }))),
          ])
        : [line("The text has no [MASK].")],
  },
};

// Any other SavedModel gets a field for each input of its default signature.
async function otherTask(model) {
  const { inputs } = (await ask(`${address(model)}/metadata`)).metadata.signature_def.signature_def.serving_default ?? {};
  if (!inputs) throw new Error("This model has no signature serving_default.");
  const isText = (name) => inputs[name].dtype === "DT_STRING";
  function parsed(name, value) {
    try {
      const found = JSON.parse(value);
      return inputs[name].tensor_shape.dim.length > 1 && !Array.isArray(found) ? [found] : found;
    } catch {
      throw new Error(`${name} must be a number, or a list such as [1, 2.5].`);
    }
  }
  return {
    fields: () => Object.keys(inputs).sort().map((name) => ({ name, label: isText(name) ? name : `${name}, as JSON`, isData: !isText(name) })),
    request: (values) => ({
      instances: [Object.fromEntries(Object.entries(values).map(([name, value]) => [name, isText(name) ? value : parsed(name, value)]))],
    }),
    show: ([row]) => [element("pre", {}, JSON.stringify(row, null, 1))],
  };
}

const address = (model) => new URL(`v1/models/${encodeURIComponent(model.name)}`, location.href).href;
const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

async function ask(url, body) {
  const response = await fetch(url, body && { method: "POST", body: JSON.stringify(body) }).catch(() => {
    throw new Error("The server did not answer. Is it still running?");
  });
  const reply = await response.json().catch(() => null);
  if (!response.ok || !reply) throw new Error(reply?.error ?? `The reply, with status ${response.status}, is not JSON.`);
  return reply;
}

async function tokenRows(model, texts) {
  const { predictions } = await ask(`${address(model)}:predict`, { signature_name: "tokenize", instances: texts });
  return predictions.map(({ token_ids, start, end, length }, row) => {
    const points = [...texts[row]];
    const tokens = range(length).filter((at) => end[at] > start[at]);
    const shown = tokens.slice(0, MOST_TOKENS).map((at) =>
      element("code", { title: `id ${token_ids[at]}` }, points.slice(start[at], end[at]).join("")));
    return element("p", {}, ...shown, element("small", {}, `${length} with the special ones`));
  });
}

function setState(state, message) {
  byId("result").dataset.state = state;
  byId("result").ariaBusy = state === "waiting";
  byId("status").textContent = message;
  if (state === "empty" || state === "error") {
    byId("answer").replaceChildren();
    byId("details").hidden = true;
  }
}

let models = [];
let current = null;
let turn = 0;

// `work` gets a function that says whether anything newer has begun, whose result must not be overwritten.
async function inTurn(work) {
  const own = ++turn;
  try {
    await work(() => own !== turn);
  } catch (error) {
    if (own === turn) setState("error", error.message);
  }
}

const choose = () => inTurn(async (isStale) => {
  const model = models[byId("model").selectedIndex];
  current = null;
  byId("run").disabled = true;
  byId("fields").replaceChildren();
  const task = TASKS[model.settings.task] ?? (await otherTask(model));
  if (isStale()) return;
  current = { model, task, fields: task.fields(model.settings) };
  byId("fields").replaceChildren(...current.fields.map(({ name, label, optional, isData }) =>
    element("label", {}, label + (optional ? " (optional)" : ""), element("textarea", { name, rows: isData ? 1 : 4, dir: "auto" }))));
  byId("run").disabled = false;
  setState("empty", "Type a text, and press Run.");
});

const run = () => inTurn(async (isStale) => {
  const { model, task, fields } = current;
  const boxes = [...byId("fields").querySelectorAll("textarea")];
  const missing = fields.findIndex((field, at) => !field.optional && !boxes[at].value.trim());
  if (missing >= 0) {
    boxes[missing].focus();
    return setState("empty", `Fill in “${fields[missing].label}” first.`);
  }
  const filled = boxes.filter((box) => box.value.trim());
  const values = Object.fromEntries(filled.map((box) => [box.name, box.value]));
  const [url, body] = [`${address(model)}:predict`, task.request(values, model.settings)];
  setState("waiting", "Waiting for the model…");
  const started = performance.now();
  const { predictions } = await ask(url, body);
  const milliseconds = performance.now() - started;
  const texts = filled.filter((box) => !fields[boxes.indexOf(box)].isData).map((box) => box.value);
  const tokens = model.settings.task ? await tokenRows(model, texts) : [];
  if (isStale()) return;
  const cut = predictions.some((row) => row?.truncated === true)
    ? [element("p", { className: "warning" }, `A text was cut to the model's ${model.settings.max_length} tokens.`)]
    : [];
  byId("answer").replaceChildren(...cut, ...task.show(predictions, values, model.settings));
  byId("tokens").replaceChildren(...tokens);
  byId("token-part").hidden = !tokens.length;
  byId("curl").textContent = `curl -d ${shellWord(JSON.stringify(body))} ${shellWord(url)}`;
  byId("details").hidden = false;
  setState("done", `Answered in ${milliseconds.toFixed(milliseconds < 10 ? 1 : 0)} ms.`);
});

const form = document.querySelector("form");
form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (current) run();
});
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
byId("model").addEventListener("change", choose);

inTurn(async () => {
  models = await ask("playground/models");
  byId("model").append(...models.map(({ name, version, settings }) => new Option(`${name} (${settings.task ?? "SavedModel"}, version ${version})`)));
  if (models.length) choose();
  else setState("empty", "No model is loaded.");
});
