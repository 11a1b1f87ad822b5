"use strict";
// What every part of the page is built from. Pieces are the user's text: they enter the page only as text nodes.

const byId = (id) => document.getElementById(id);
const percent = (perMille) => `${(perMille / 10).toFixed(1)}%`;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Isolated, so that a right-to-left piece doesn't reorder the words and numbers around it.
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
  // Not "pointerenter", which also fires when the page scrolls under a pointer at rest.
  for (const name of ["pointermove", "focusin"]) target.addEventListener(name, () => picker.preview(index));
  for (const name of ["pointerleave", "focusout"]) target.addEventListener(name, () => picker.endPreview(index));
  return target;
}

function tokenButtons(pieces, picker) {
  return pieces.map((text, index) => pickable(element("button", "token", piece(text)), index, picker));
}

function markPinned(buttons, pinned) {
  buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === pinned));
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
