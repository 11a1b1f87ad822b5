"use strict";
// Pieces are the user's text: they enter the page only as text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const config = data.config;
let focus = 0; // The source token whose numbers are shown.

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function setText(selector, text) {
  for (const found of document.querySelectorAll(selector)) found.textContent = text;
}

function shaded(cell, share) {
  cell.style.background = `rgba(${share < 0 ? "214, 96, 40" : "37, 99, 201"}, ${0.6 * Math.abs(share)})`;
  return cell;
}

const percent = (perMille) => `${Math.round(perMille / 10)}%`;
const token = (piece, note) => element("span", "token", piece, element("small", "", note));

function pickableTokens(pieces, pick) {
  return pieces.map((piece, index) => {
    const button = element("button", "token", piece);
    button.onmouseenter = button.onfocus = () => pick(index);
    return button;
  });
}

function markActive(elements, active) {
  [...elements].forEach((each, index) => each.classList.toggle("active", index === active));
}

// Lays out queries above keys, and returns a function that draws one query's weights as lines.
function linkView(id, queries, keys, pick) {
  const above = pickableTokens(queries, pick);
  const below = keys.map((piece) => token(piece, "0%"));
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  const rows = [element("div", "tokens", ...above), svg, element("div", "tokens", ...below)];
  byId(id).replaceChildren(element("div", "links", ...rows));
  const middle = (chip) => chip.offsetLeft + chip.offsetWidth / 2;
  return (query, weights) => {
    markActive(above, query);
    below.forEach((chip, key) => (shaded(chip, weights[key] / 1000).lastChild.textContent = percent(weights[key])));
    const lines = below.map((chip, key) => {
      const line = document.createElementNS(svg.namespaceURI, "line");
      const share = weights[key] / 1000;
      const shape = { x1: middle(above[query]), y1: 0, x2: middle(chip), y2: "100%" };
      const look = { "stroke-width": 1 + 5 * share, opacity: Math.sqrt(share) };
      for (const [name, value] of Object.entries({ ...shape, ...look })) line.setAttribute(name, value);
      return line;
    });
    svg.replaceChildren(...lines);
  };
}

function showVectors(id, named) {
  const vectors = Object.entries(named).filter(([, all]) => all).map(([name, all]) => [name, all[focus]]);
  const rows = vectors.map(([name, { first, size, mean, deviation }]) => {
    const cells = first.map((value) => {
      const text = value.toFixed(Math.abs(value) < 100 ? 2 : 0);
      return shaded(element("td", "", text), Math.tanh(value / (3 * deviation || 1)));
    });
    const moments = `… ${size} numbers, mean ${mean.toFixed(2)}, deviation ${deviation.toFixed(2)}`;
    return element("tr", "", element("th", "", name), ...cells, element("th", "", moments));
  });
  byId(id).replaceChildren(element("table", "vectors", ...rows));
}

const encoderLayer = () => data.encoder[byId("encoder-layer").value];
const encoderWeights = () => encoderLayer().self_attention.weights[byId("encoder-head").value];
const drawEncoderLinks = linkView("encoder-links", data.source, data.source, showFocus);

function showFocus(index) {
  focus = index;
  const { self_attention: attention, feed_forward: network } = encoderLayer();
  const { embedding, position_encoding: position, sum } = data.embedding;
  setText(".focus", data.source[focus]);
  markActive(byId("embedding-tokens").children, focus);
  markActive(byId("encoder-matrix").querySelectorAll("tr"), focus + 1);
  drawEncoderLinks(focus, encoderWeights()[focus]);
  showVectors("embedding", { embedding, position, sum });
  showVectors("residual", { x: attention.input, attention: attention.update, sum: attention.sum });
  showVectors("norm", { before: attention.norm_before, after: attention.norm_after });
  showVectors("feed-forward", { widen: network.widened, activate: network.activated, narrow: network.update });
}

function showEncoder() {
  const header = element("tr", "", ...["from ↓ to →", ...data.source].map((piece) => element("th", "", piece)));
  const rows = encoderWeights().map((weights, query) => {
    const cells = weights.map((weight) => shaded(element("td", "", percent(weight)), weight / 1000));
    const row = element("tr", "", element("th", "", data.source[query]), ...cells);
    row.onmouseenter = () => showFocus(query);
    return row;
  });
  byId("encoder-matrix").replaceChildren(element("table", "", header, ...rows));
  showFocus(focus);
}

function showDecoder() {
  const step = byId("step").value - 1;
  const written = data.written.slice(0, step + 1);
  const [layer, head] = [data.decoder[byId("decoder-layer").value], byId("decoder-head").value];
  const drawOwn = linkView("written-links", written, written, showLinks);
  const drawCross = linkView("cross-links", written, data.source, showLinks);
  function showLinks(query) {
    drawOwn(query, layer.self_attention[head][query]);
    drawCross(query, layer.cross_attention[head][query]);
  }
  showLinks(step);

  const bars = data.likeliest[step].map(([piece, probability]) => {
    const bar = element("div", "");
    bar.style.width = `${100 * probability}%`;
    return element("div", "bar", element("span", "", piece), element("span", "", `${(100 * probability).toFixed(1)}%`), bar);
  });
  byId("likeliest").replaceChildren(...bars);
  const ending = data.outputIds[step] === config.end_id ? ": end-of-sentence, so decoding stops." : "";
  setText("#step-number", `${step + 1} of ${data.output.length}`);
  setText("#choice", `It chooses ${data.output[step]} (${(100 * data.chosen[step]).toFixed(1)}%)${ending}`);
}

// The formulas follow the model's config: T5 differs from the paper in most of them.
function showFormulas() {
  const relative = config.positions === "relative";
  const [rms, pre] = [config.norm === "rms", config.norm_position === "pre"];
  const lookUp = `x = E[id]${config.scale_embeddings ? " · √width" : ""}`;
  const waves = " + PE(position), where PE holds the sine and cosine of position / 10000^(2i / width)";
  setText("#embedding-formula", lookUp + (data.embedding.position_encoding ? waves : ""));
  setText("#embedding-sentence", relative
    ? "Each id picks a learnt vector. This model adds no position to it: distances enter as a bias in attention."
    : "Each id picks a learnt vector, and a pattern of waves is added to say where the token stands.");
  document.querySelectorAll(".attention-formula").forEach((formula, index) => {
    const bias = relative && index < 2 ? " + bias(distance)" : "";
    const mask = "mask" in formula.dataset ? " + mask" : "";
    formula.textContent = `Attention(Q, K, V) = softmax(QKᵀ${config.scale_attention ? " / √d" : ""}${bias}${mask}) V`;
  });
  setText(".residual-formula", pre ? "sum = x + Attention(Norm(x))" : "sum = x + Attention(x)");
  setText("#norm-name", rms ? "RMS norm" : "LayerNorm");
  setText("#norm-formula", rms ? "Norm(x) = γ · x / √(mean(x²) + ε)" : "Norm(x) = γ · (x − mean) / √(deviation² + ε) + β");
  setText("#norm-sentence", `It brings ${pre ? "x, on its way into attention," : "the sum"} to a steady size, so that layers can be stacked.`);
  const activation = { relu: "ReLU", gelu: "GELU", gelu_tanh: "GELU", swish: "Swish" }[config.activation];
  const [b1, b2] = config.feed_forward_bias ? [" + b₁", " + b₂"] : ["", ""];
  const hidden = `${activation}(xW₁${b1})`;
  setText("#feed-forward-formula", `FFN(x) = ${config.gated ? `(${hidden} ⊙ xV)` : hidden} W₂${b2}`);
}

function offer(id, count, onchange, extra) {
  const names = [...Array.from({ length: count }, (_, index) => `${index + 1}`), ...extra];
  byId(id).append(...names.map((name, index) => new Option(name, index)));
  byId(id).value = extra.length ? count : 0;
  byId(id).onchange = onchange;
}

byId("source-tokens").append(...data.source.map((piece, index) => token(piece, data.sourceIds[index])));
byId("output-tokens").append(...data.output.map((piece, index) => token(piece, data.outputIds[index])));
byId("embedding-tokens").append(...pickableTokens(data.source, showFocus));
offer("encoder-layer", data.encoder.length, showEncoder, []);
offer("encoder-head", config.heads, showEncoder, ["average"]);
offer("decoder-layer", data.decoder.length, showDecoder, []);
offer("decoder-head", config.heads, showDecoder, ["average"]);
byId("step").max = data.output.length;
byId("step").oninput = showDecoder;
showFormulas();
showEncoder();
showDecoder();
