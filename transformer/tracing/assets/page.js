"use strict";
// Draws the page from the JSON that render.py embeds. A "piece" is a token's text. Pieces come from the user, so they
// enter the page only as text nodes.

const byId = (id) => document.getElementById(id);
const percent = (perMille) => `${(perMille / 10).toFixed(1)}%`;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// The <bdi> element isolates it, so that a right-to-left piece doesn't reorder the words and numbers around it.
const piece = (text) => element("bdi", "piece", text);
const chip = (text, note) => element("span", "token", piece(text), element("small", "", note));

// `strength` lies between -1 and 1.
function shaded(cell, strength) {
  cell.style.background = `rgba(${strength < 0 ? "214, 96, 40" : "37, 99, 201"}, ${0.55 * Math.abs(strength)})`;
  return cell;
}

// A click pins token `index`, and so does Enter on a button. The pointer and the focus preview it while they stay.
function pickable(target, index, picker) {
  target.addEventListener("click", () => picker.pin(index));
  // "pointerenter" won't do, since it also fires when the page scrolls under a pointer at rest.
  for (const name of ["pointermove", "focusin"]) target.addEventListener(name, () => picker.preview(index));
  for (const name of ["pointerleave", "focusout"]) target.addEventListener(name, () => picker.endPreview(index));
  return target;
}

function tokenButtons(pieces, picker) {
  return pieces.map((text, index) => pickable(element("button", "token", piece(text)), index, picker));
}

function setTabStop(buttons, stop) {
  buttons.forEach((button, index) => (button.tabIndex = index === stop ? 0 : -1));
}

// The tab stop is the button that has the focus, and otherwise the pinned one.
function markPinned(buttons, pinned) {
  buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === pinned));
  if (!buttons.includes(document.activeElement)) setTabStop(buttons, pinned);
}

// Makes the buttons in `box` a single stop for Tab. The arrow keys, Home and End move among them.
// `coveredAbove` returns the height of the box's own sticky heading.
function buttonGroup(box, buttons, name, coveredAbove = () => 0) {
  box.setAttribute("role", "toolbar");
  box.setAttribute("aria-label", name);
  buttons.forEach((button, index) => {
    const [before, after, last] = [index - 1, index + 1, buttons.length - 1];
    const moves = { ArrowLeft: before, ArrowUp: before, ArrowRight: after, ArrowDown: after, Home: 0, End: last };
    button.addEventListener("keydown", (event) => {
      if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      buttons[moves[event.key]]?.focus({ preventScroll: true });
    });
    button.addEventListener("focus", () => {
      setTabStop(buttons, index);
      // A button that moved between the press and the release of the mouse would lose the click.
      if (!button.matches(":focus-visible")) return;
      reveal(box, button, coveredAbove());
      revealOnPage(button);
    });
    button.addEventListener("blur", () => {
      setTabStop(buttons, buttons.findIndex((each) => each.getAttribute("aria-pressed") === "true"));
    });
  });
}

// Scrolls the page until `target` is clear of the sticky controls. The style sheet's scroll-padding can't do this,
// since it would also move the page whenever those controls get the focus.
function revealOnPage(target) {
  const covered = (target.closest("section").querySelector(".controls")?.offsetHeight ?? 0) + 8;
  const { top, bottom } = target.getBoundingClientRect();
  window.scrollBy(0, Math.min(top - covered, Math.max(bottom + 8 - window.innerHeight, 0)));
}

// Scrolls only `box`, and only if it must: scrollIntoView would move the whole page too.
function reveal(box, target, coveredAbove = 0) {
  const [outer, inner] = [box.getBoundingClientRect(), target.getBoundingClientRect()];
  if (inner.left < outer.left || inner.right > outer.left + box.clientWidth + 1) {
    box.scrollLeft += inner.left - outer.left - (box.clientWidth - inner.width) / 2;
  }
  if (inner.top < outer.top + coveredAbove || inner.bottom > outer.top + box.clientHeight + 1) {
    box.scrollTop += inner.top - outer.top - (box.clientHeight + coveredAbove - inner.height) / 2;
  }
}

const LINKS_NAMED = 3;

// Draws one token's attention as lines from a row of queries to a row of keys, and names the strongest in a caption.
// `unit` is what a query is called, "token" or "step". Each row scrolls by itself, since on a small screen a query
// and the keys it looks at may be further apart than the screen is wide.
function linkView(queries, keys, unit, picker) {
  const above = tokenButtons(queries, picker);
  const below = keys.map((text) => chip(text, ""));
  const [queryRow, keyRow] = [element("div", "strip queries", ...above), element("div", "strip keys", ...below)];
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  const caption = element("p", "caption");
  const root = element("div", "links", caption, queryRow, svg, keyRow);
  buttonGroup(queryRow, above, "Tokens that attend");
  // This row has no buttons, but the arrow keys scroll it.
  keyRow.tabIndex = 0;
  keyRow.setAttribute("role", "group");
  keyRow.setAttribute("aria-label", "Tokens that are attended to");
  keyRow.addEventListener("focus", () => keyRow.matches(":focus-visible") && revealOnPage(keyRow));
  let shown = { query: 0, weights: [] };

  function drawLines() {
    const left = svg.getBoundingClientRect().left;
    const middle = (token) => token.getBoundingClientRect().left + token.offsetWidth / 2 - left;
    const lines = shown.weights.map((perMille, key) => {
      const line = document.createElementNS(svg.namespaceURI, "line");
      const shape = { x1: middle(above[shown.query]), y1: 0, x2: middle(below[key]), y2: "100%" };
      const look = { "stroke-width": 1 + perMille / 200, opacity: Math.sqrt(perMille / 1000) };
      for (const [name, value] of Object.entries({ ...shape, ...look })) line.setAttribute(name, value);
      return line;
    });
    svg.replaceChildren(...lines);
  }

  function strongest() {
    const keysByWeight = [...shown.weights.keys()].sort((one, other) => shown.weights[other] - shown.weights[one]);
    return keysByWeight.slice(0, LINKS_NAMED).filter((key) => shown.weights[key] > 0);
  }

  function describe(previewing) {
    const subject = element("b", "", `${previewing ? "Preview of" : "Pinned"} ${unit} ${shown.query + 1}: `);
    const links = strongest().flatMap((key, rank) => [
      rank ? ", then " : " looks most at ",
      piece(keys[key]),
      ` (no. ${key + 1}, ${percent(shown.weights[key])})`,
    ]);
    caption.replaceChildren(subject, piece(queries[shown.query]), ...links, ".");
  }

  // Keys past the end of `weights` are masked.
  function show(pinned, query, weights) {
    const changed = weights !== shown.weights;
    shown = { query, weights };
    root.classList.toggle("previewing", query !== pinned);
    markPinned(above, pinned);
    above.forEach((button, index) => {
      button.classList.toggle("previewed", index === query && query !== pinned);
      button.classList.toggle("later", index > pinned);
    });
    below.forEach((token, key) => (token.hidden = key >= weights.length));
    weights.forEach((perMille, key) => (shaded(below[key], perMille / 1000).lastChild.textContent = percent(perMille)));
    describe(query !== pinned);
    if (changed) reveal(keyRow, below[strongest()[0]]);
    drawLines();
  }

  queryRow.onscroll = keyRow.onscroll = drawLines;
  window.addEventListener("resize", drawLines);
  return { root, show, revealQuery: (query) => reveal(queryRow, above[query]) };
}

// Shows all the encoder's attention weights as a table, whose labels stay in view as it scrolls.
function matrixView(pieces, picker) {
  const label = (text, index) => [element("small", "", `${index + 1} `), piece(text)];
  const buttons = pieces.map((text, index) => element("button", "", ...label(text, index)));
  const cells = pieces.map(() => pieces.map(() => element("td", "")));
  const rows = buttons.map((button, query) =>
    pickable(element("tr", "", element("th", "", button), ...cells[query]), query, picker),
  );
  const columns = pieces.map((text, index) => element("th", "", ...label(text, index)));
  const head = element("thead", "", element("tr", "", element("th", "", "from ↓ to →"), ...columns));
  const root = element("div", "matrix", element("table", "", head, element("tbody", "", ...rows)));
  buttonGroup(root, buttons, "Attention weights of every token", () => head.offsetHeight);

  function show(pinned, weights) {
    markPinned(buttons, pinned);
    cells.forEach((row, query) =>
      row.forEach((cell, key) => (shaded(cell, weights[query][key] / 1000).textContent = percent(weights[query][key]))),
    );
    reveal(root, buttons[pinned], head.offsetHeight);
  }

  return { root, show };
}

// Shows the pinned token's values in one of the rows that stages.py lays out.
function rowElement({ symbol, formula, meaning, values, size }, token) {
  const numbers = (values.length === 1 ? values[0] : values[token]).split(" ");
  const largest = Math.max(...numbers.map(Math.abs)) || 1;
  const cells = numbers.map((text) => shaded(element("span", "", text), size > 1 ? (0.6 * text) / largest : 0));
  const equation = element("span", "formula", formula ? `${symbol} = ${formula}` : symbol);
  const label = element("div", "", equation, " ", element("small", "", `(${meaning})`));
  const rest = element("small", "", size > 1 ? `… of ${size}` : "");
  return element("div", "row", label, element("div", "numbers", ...cells), rest);
}

// Lays out `stages` in `host`, with what `pictures` holds for each kind of attention. Returns a function that fills
// in one token's numbers, from these stages or from another layer's.
function stagesView(host, stages, pictures = {}) {
  const parts = stages.map(({ title, explanation, attention }) => {
    const [owner, rows] = [element("span", "owner"), element("div", "rows")];
    const [heading, words] = [element("h3", "", title, " "), element("p", "", explanation)];
    // A picture may be previewing another token, so the pinned one's name goes below it.
    const picture = attention ? [pictures[attention], owner] : [];
    if (!attention) heading.append(owner);
    host.append(element("div", "stage", heading, words, ...picture, rows));
    return { owner, rows };
  });
  return (current, token, ownerName) =>
    parts.forEach(({ owner, rows }, index) => {
      owner.textContent = ownerName;
      rows.replaceChildren(...current[index].rows.map((row) => rowElement(row, token)));
    });
}

// Shows one step's likeliest tokens with their logits and probabilities, and says which is written.
function showChoice({ pieces, columns, probabilities, others, logsumexp, chosen, ends, unknown }, step) {
  function tableRow(name, numbers, perMille) {
    const bar = element("td", "probability", percent(perMille));
    bar.style.backgroundSize = `${perMille / 10}% 100%`;
    return element("tr", "", element("th", "", name), ...numbers.map((text) => element("td", "", text)), bar);
  }

  const headings = ["token", ...Object.keys(columns), "p = exp(logit − L)"].map((text) => element("th", "", text));
  const numbers = Object.values(columns);
  const rows = pieces.map((text, rank) =>
    tableRow(piece(text), numbers.map((column) => column[rank]), probabilities[rank]),
  );
  rows[chosen].className = "chosen";
  rows.push(tableRow("all others", numbers.map(() => ""), others));
  const head = element("thead", "", element("tr", "", ...headings));
  byId("likeliest").replaceChildren(head, element("tbody", "", ...rows));
  byId("logsumexp").textContent = logsumexp;

  const remarks = [
    chosen > 0 ? " The decoding settings forbid the likelier tokens here." : "",
    unknown ? " It stands for no known text, so the answer has \ufffd in its place." : "",
    ends ? " That is end-of-sentence, so decoding stops." : "",
  ];
  const probability = ` (${percent(probabilities[chosen])}).`;
  byId("choice").replaceChildren(`Step ${step + 1} writes `, piece(pieces[chosen]), probability, ...remarks);
  byId("writes").replaceChildren(element("small", "", "Writes "), piece(pieces[chosen]), probability);
}

// Shows the answer up to this step. If it doesn't fit, its end is shown, which is on the left in Arabic.
function showAnswer(text) {
  const box = byId("so-far");
  box.textContent = text.replaceAll("\n", " ↵ ");
  box.scrollLeft = getComputedStyle(box).direction === "rtl" ? -box.scrollWidth : box.scrollWidth;
}

// The rest joins the controls to the views. Only the controls record what is pinned, so the two can't disagree.

const data = JSON.parse(byId("data").textContent);

function addOptions(select, names, chosen = 0) {
  select.append(...names.map((name, index) => new Option(name, index)));
  select.value = chosen;
}

// Builds the view of the encoder or the decoder. `control` counts tokens from `first`. `attended` has the keys of
// each kind of attention. Only the links follow a preview: all numbers are the pinned token's.
function stackView({ name, control, first, unit, queries, attended }) {
  const stack = data[name];
  const [layer, head, counter] = [byId(`${name}-layer`), byId(`${name}-head`), byId(`${unit}-number`)];
  const counted = (count) => Array.from({ length: count }, (_, index) => `${index + 1}`);
  addOptions(layer, counted(stack.layers.length));
  addOptions(head, [...counted(data.heads), "average"], data.heads);

  let previewed = null;
  const pinned = () => control.value - first;
  const weights = (attention) => stack.weights[layer.value][attention][head.value];
  const picker = {
    pin(index) {
      control.value = index + first;
      control.dispatchEvent(new Event("input"));
    },
    preview(index) {
      if (index !== previewed) showLinks(index);
    },
    endPreview(index) {
      if (index === previewed) showLinks(null);
    },
  };
  const links = Object.entries(attended).map(([attention, keys]) => [attention, linkView(queries, keys, unit, picker)]);

  function showLinks(preview) {
    previewed = preview;
    const query = preview ?? pinned();
    for (const [attention, view] of links) view.show(pinned(), query, weights(attention)[query]);
    counter.textContent = query === pinned() ? `${query + 1} of ${queries.length}` : `preview ${query + 1}`;
    counter.classList.toggle("previewing", query !== pinned());
  }

  const pictures = Object.fromEntries(links.map(([attention, view]) => [attention, view.root]));
  const showEmbedding = stagesView(byId(`${name}-embedding`), stack.embedding);
  const showLayer = stagesView(byId(`${name}-stages`), stack.layers[0], pictures);
  const showEnding = stagesView(byId(`${name}-ending`), stack.ending);

  function show() {
    const owner = `${unit} ${pinned() + 1}, ${queries[pinned()]}`;
    showEmbedding(stack.embedding, pinned(), owner);
    showLayer(stack.layers[layer.value], pinned(), `layer ${layer.selectedIndex + 1}, ${owner}`);
    showEnding(stack.ending, pinned(), owner);
    for (const [, view] of links) view.revealQuery(pinned());
    showLinks(null);
  }

  // `showMore` shows what only this stack has.
  function start(showMore) {
    const showAll = () => {
      show();
      showMore();
    };
    for (const input of [control, layer, head]) input.oninput = showAll;
    // After Back, the browser restores the controls without an input event, and before "pageshow".
    window.addEventListener("pageshow", showAll);
    showAll();
  }

  return { picker, pinned, weights, start };
}

function startEncoder() {
  const control = byId("token");
  addOptions(control, data.source.map((text, index) => `${index + 1}: ${text}`));
  const attended = { self_attention: data.source };
  const encoder = stackView({ name: "encoder", control, first: 0, unit: "token", queries: data.source, attended });
  const buttons = tokenButtons(data.source, encoder.picker);
  byId("embedding-tokens").append(...buttons);
  buttonGroup(byId("embedding-tokens"), buttons, "Input tokens");
  const matrix = matrixView(data.source, encoder.picker);
  byId("encoder").querySelector(".links").after(matrix.root);
  encoder.start(() => {
    markPinned(buttons, encoder.pinned());
    matrix.show(encoder.pinned(), encoder.weights("self_attention"));
  });
}

function startDecoder() {
  const [control, steps] = [byId("step"), data.output.length];
  control.max = steps;
  const attended = { self_attention: data.written, cross_attention: data.source };
  const decoder = stackView({ name: "decoder", control, first: 1, unit: "step", queries: data.written, attended });
  byId("previous").onclick = () => decoder.picker.pin(Math.max(decoder.pinned() - 1, 0));
  byId("next").onclick = () => decoder.picker.pin(Math.min(decoder.pinned() + 1, steps - 1));
  decoder.start(() => {
    const step = decoder.pinned();
    // `disabled` would take the focus from someone who is stepping with Enter.
    byId("previous").setAttribute("aria-disabled", step === 0);
    byId("next").setAttribute("aria-disabled", step === steps - 1);
    showChoice(data.choices[step], step);
    showAnswer(data.answers[step]);
  });
}

byId("source-tokens").append(...data.source.map((text, index) => chip(text, data.sourceIds[index])));
byId("output-tokens").append(...data.output.map((text, index) => chip(text, data.outputIds[index])));
startEncoder();
startDecoder();
