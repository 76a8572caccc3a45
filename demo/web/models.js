// From text to a classifier's or a tagger's answer, with a fixed-length export. `build.py` writes the settings.

import { Tensor, loadAndCompile, loadLiteRt } from "./lib/litert.js";
import { Tokenizer } from "./lib/tokenizers.js";

async function readJson(path) {
  const reply = await fetch(path);
  if (!reply.ok) throw new Error(`${path}: ${reply.status}`);
  return reply.json();
}

class Model {
  constructor(settings, tokenizer, flatbuffer) {
    Object.assign(this, { settings, tokenizer, flatbuffer });
  }

  // One row of ids, special tokens included, to its probabilities.
  async run(ids) {
    const length = this.settings.fixed_length;
    const grids = { token_ids: ids, padding_mask: ids.map(() => 1), segment_ids: [] };
    const inputs = {};
    for (const [name, values] of Object.entries(grids)) {
      inputs[name] = new Tensor(Int32Array.from({ length }, (_, at) => values[at] ?? 0), [1, length]);
    }
    const { probabilities } = await this.flatbuffer.run(inputs);
    const values = Array.from(await probabilities.data());
    for (const tensor of [probabilities, ...Object.values(inputs)]) tensor.delete();
    return values;
  }
}

class Classifier extends Model {
  async answer(text) {
    const { labels, fixed_length, threshold, thresholds, no_label } = this.settings;
    const { ids } = this.tokenizer.encode(text, { truncation: true, max_length: fixed_length + 1 });
    const truncated = ids.length > fixed_length;
    if (truncated) ids.splice(-1 - this.settings.end.length, 1);
    const ranked = (await this.run(ids))
      .map((score, at) => ({ label: labels[at], score, given: score >= thresholds?.[at] }))
      .sort((a, b) => b.score - a.score);
    const best = ranked[0].score < threshold ? no_label : ranked[0].label;
    const given = thresholds ? ranked.filter((each) => each.given).map((each) => each.label) : [best];
    return { labels: given, ranked, truncated };
  }
}

class Tagger extends Model {
  // Entities as CoNLL's scorer groups them. `start` and `end` are indices of the JavaScript string.
  async answer(text) {
    const entities = [];
    let previous = { closes: true };
    for (const { start, end, tag } of await this.tagged(this.words(text))) {
      if (tag.inside && (tag.opens || previous.closes || tag.kind !== previous.kind)) {
        entities.push({ type: tag.type, start, end });
      } else if (tag.inside) {
        entities.at(-1).end = end;
      }
      previous = tag;
    }
    const marks = /\p{M}*/uy;
    for (const entity of entities) {
      marks.lastIndex = entity.end;
      entity.end += marks.exec(text)[0].length;
    }
    return { entities };
  }

  // The tokenizer gives no offsets, so each character is normalized alone, and remembers where it came from.
  words(text) {
    const origins = [];
    let normalized = "";
    for (const { 0: character, index } of text.matchAll(/./gsu)) {
      const form = this.tokenizer.normalizer(character);
      normalized += form;
      origins.push(...Array(form.length).fill([index, index + character.length]));
    }
    let at = 0;
    return this.tokenizer.pre_tokenizer(normalized).map((word) => {
      const first = normalized.indexOf(word, at);
      at = first + word.length;
      const ids = this.tokenizer.model([word]).map((piece) => this.tokenizer.token_to_id(piece));
      return { start: origins[first][0], end: origins[at - 1][1], ids };
    });
  }

  // A long text is read in windows that overlap. A piece takes its tag from the one in which it is further from an edge.
  async tagged(words) {
    const { tags, room, overlap, start, end } = this.settings;
    const ids = words.flatMap((word) => word.ids);
    const found = [];
    for (let first = 0; found.length < ids.length; first += room - overlap) {
      const values = await this.run([...start, ...ids.slice(first, first + room), ...end]);
      const owned = first + room >= ids.length ? ids.length : first + room - Math.ceil(overlap / 2);
      while (found.length < owned) {
        const column = start.length + found.length - first;
        const row = values.slice(column * tags.length, (column + 1) * tags.length);
        found.push(tags[row.indexOf(Math.max(...row))]);
      }
    }
    let piece = 0;
    return words.map((word) => {
      const tag = found[piece];
      piece += word.ids.length;
      return { ...word, tag };
    });
  }
}

async function loadModel(settings) {
  const description = await readJson(`${settings.folder}/tokenizer.json`);
  // A typed [SEP] stays text, as it did in training.
  description.added_tokens = description.added_tokens.filter((token) => !token.special);
  const flatbuffer = await loadAndCompile(`${settings.folder}/model.tflite`, { accelerator: "wasm" });
  return new (settings.tags ? Tagger : Classifier)(settings, new Tokenizer(description, {}), flatbuffer);
}

export const models = loadLiteRt("lib/").then(async () => Promise.all((await readJson("models.json")).map(loadModel)));
