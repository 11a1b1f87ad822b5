// Joins the controls to the views. The controls are the only record of what is pinned, so the two can't disagree.

const data = JSON.parse(byId("data").textContent);

function offer(select, names, chosen = 0) {
  select.append(...names.map((name, index) => new Option(name, index)));
  select.value = chosen;
}

// What the encoder and the decoder have in common. `control` counts tokens from `first`. `attended` has the keys of
// each kind of attention. Only the links follow a preview: all numbers are the pinned token's.
function stackView({ name, control, first, unit, queries, attended }) {
  const stack = data[name];
  const [layer, head, counter] = [byId(`${name}-layer`), byId(`${name}-head`), byId(`${unit}-number`)];
  const counted = (count) => Array.from({ length: count }, (_, index) => `${index + 1}`);
  offer(layer, counted(stack.layers.length));
  offer(head, [...counted(data.heads), "average"], data.heads);

  let previewed = null;
  const pinned = () => control.value - first;
  const shares = (attention) => stack.shares[layer.value][attention][head.value];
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
    for (const [attention, view] of links) view.show(pinned(), query, shares(attention)[query]);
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

  return { picker, pinned, shares, start };
}

function startEncoder() {
  const control = byId("token");
  offer(control, data.source.map((text, index) => `${index + 1}: ${text}`));
  const attended = { self_attention: data.source };
  const encoder = stackView({ name: "encoder", control, first: 0, unit: "token", queries: data.source, attended });
  const buttons = tokenButtons(data.source, encoder.picker);
  byId("embedding-tokens").append(...buttons);
  const matrix = matrixView(data.source, encoder.picker);
  byId("encoder").querySelector(".links").after(matrix.root);
  encoder.start(() => {
    markPinned(buttons, encoder.pinned());
    matrix.show(encoder.pinned(), encoder.shares("self_attention"));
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
    // Not `disabled`, which would take the focus from someone who is stepping with Enter.
    byId("previous").setAttribute("aria-disabled", step === 0);
    byId("next").setAttribute("aria-disabled", step === steps - 1);
    showChoice(data.choices[step], step);
  });
}

byId("source-tokens").append(...data.source.map((text, index) => chip(text, data.sourceIds[index])));
byId("output-tokens").append(...data.output.map((text, index) => chip(text, data.outputIds[index])));
startEncoder();
startDecoder();
