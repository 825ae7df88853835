// What the console's pages add to plain links and forms: live updates, dialogs and the theme.
// It builds no markup. All that it shows was rendered, and escaped, by the broker.
"use strict";

const POLL_MS = 2000;
const POLL_TIMEOUT_MS = 10000;
const TYPING_MS = 150;
const AIMING_MS = 3000;
const TOAST_MS = 7000;

const root = document.documentElement;
const pick = (selector, within = document) => within.querySelector(selector);
const pickAll = (selector, within = document) => [...within.querySelectorAll(selector)];

// A browser may be set to refuse storage, which must cost no more than the memory.
function storage(name, use) {
  try {
    return use(window[name]);
  } catch {
    return null;
  }
}

// The theme follows the system, until the switch chooses the other one.

root.dataset.theme = storage("localStorage", (it) => it.getItem("theme")) ?? "";

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = next === system ? "" : next;
  storage("localStorage", (it) => it.setItem("theme", root.dataset.theme));
}

// Updating in place. Only what differs is touched, so focus, selection and scrolling stay.

let lastAim = 0;

const keyOf = (node) => node.dataset?.key ?? node.getAttribute?.("id") ?? null;

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data && !isSelected(old)) old.data = fresh.data;
    return;
  }
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

function morphChildren(parent, fresh) {
  const keyed = new Map([...parent.children].filter(keyOf).map((it) => [keyOf(it), it]));
  const unkeyed = [...parent.childNodes].filter((it) => !keyOf(it));
  const children = [...fresh.childNodes].map((child) => {
    const old = keyOf(child) ? keyed.get(keyOf(child)) : unkeyed.shift();
    if (old?.nodeName !== child.nodeName) return child;
    morph(old, child);
    return old;
  });
  // Rows keep their order under a pointer that is about to click, and under a selection.
  const isAimedAt = Date.now() - lastAim < AIMING_MS && parent.matches(":hover");
  if (parent.matches("tbody") && (isAimedAt || isSelected(parent))) return;
  const kept = new Set(children);
  [...parent.childNodes].filter((it) => !kept.has(it)).forEach((it) => it.remove());
  // To move a node is to blur it, so the others move around the one that has the focus.
  const focused = children.findIndex((it) => it.contains(document.activeElement));
  children.forEach((child, index) => {
    if (index === focused) {
      while (parent.childNodes[index] !== child) parent.childNodes[index].remove();
    } else if (parent.childNodes[index] !== child) {
      parent.insertBefore(child, parent.childNodes[index] ?? null);
    }
  });
}

function isSelected(node) {
  return !getSelection().isCollapsed && getSelection().containsNode(node, true);
}

// Fills in what only the browser knows: where it found the broker.
function locate(page) {
  pickAll("[data-host]", page).forEach((it) => (it.textContent = location.hostname));
  pickAll("[data-base]", page).forEach((it) => (it.textContent = resolve(".").href));
}

// Not against the document's own base, which may have a password that `fetch` would refuse.
const resolve = (url) => new URL(url, location.origin + location.pathname + location.search);

async function load(url, options) {
  const response = await fetch(resolve(url), options);
  const text = await response.text();
  const isPage = response.headers.get("content-type")?.startsWith("text/html");
  const page = new DOMParser().parseFromString(isPage ? text : "", "text/html");
  locate(page);
  const reason = pick("[data-reason]", page)?.textContent ?? text;
  return { page, status: response.status, failure: response.ok ? null : reason };
}

// Live updates. `turn` lets the latest request win over any that is still under way.

let turn = 0;
let timer;
let isPaused = false;

function schedule(delay = POLL_MS) {
  clearTimeout(timer);
  const isLive = pick("main").hasAttribute("data-poll");
  if (isLive && !isPaused && !document.hidden) timer = setTimeout(() => update(), delay);
}

// With a `url`, shows all of that page. Without, only updates the live parts of this one.
async function update(url) {
  clearTimeout(timer);
  const [main, mine, isWhole] = [pick("main"), ++turn, url !== undefined];
  const signal = AbortSignal.timeout(isWhole ? 10 * POLL_TIMEOUT_MS : POLL_TIMEOUT_MS);
  const { page, status, failure } = await load(url ?? main.dataset.poll, { signal }).catch(() => ({
    failure: "The broker is not answering.",
  }));
  if (mine !== turn) return;
  const isStandby = pick("[data-failure]", main) !== null;
  report(isStandby && status === 503 ? null : failure);
  if (isStandby && status && status !== 503) return location.replace(resolve(""));
  if (isWhole && !failure) {
    lastAim = 0;
    morph(main, pick("main", page));
  } else if (!failure) {
    for (const part of pickAll("[data-live]", main)) {
      const fresh = page.getElementById(part.id);
      if (fresh) morph(part, fresh);
    }
    main.dataset.poll = pick("main", page).dataset.poll;
  }
  syncTicks();
  // To go on with a password that no longer fits would count as guessing.
  if (status !== 401) schedule();
}

function report(failure) {
  const [away, words] = [pick("#away"), failure ? `${failure} This page is out of date.` : ""];
  if (away.textContent !== words) away.textContent = words;
  away.hidden = !failure;
  root.dataset.pulse = isPaused ? "paused" : failure ? "away" : "live";
  const pulse = pick("#pulse");
  if (pulse) pulse.textContent = isPaused ? "Paused" : failure ? "No updates" : "Live";
}

function switchUpdates() {
  isPaused = !isPaused;
  turn++;
  report(null);
  schedule(0);
}

let typing;

function searchSoon(form) {
  clearTimeout(typing);
  typing = setTimeout(() => {
    const url = `${form.getAttribute("action")}?${new URLSearchParams(new FormData(form))}`;
    history.replaceState(null, "", resolve(url));
    update(url);
  }, TYPING_MS);
}

// Forms. The broker answers with a question, an outcome or a failure.

let toasting;

function toast(words, isFailure = false) {
  Object.assign(pick("#toast"), { textContent: words, className: isFailure ? "bad" : "" });
  clearTimeout(toasting);
  toasting = setTimeout(() => (pick("#toast").textContent = ""), TOAST_MS);
}

async function post(form, submitter) {
  if (form.ariaBusy) return;
  const url = submitter?.getAttribute("formaction") ?? form.getAttribute("action");
  const body = new URLSearchParams(new FormData(form));
  form.ariaBusy = "true";
  const { page, failure } = await load(url, { method: "POST", body }).catch(() => ({
    failure: "The broker did not answer, so this may or may not have been done.",
  }));
  form.ariaBusy = null;
  pick(".callout", form)?.remove();
  if (failure) return complain(form, failure);
  const question = pick("[data-question]", page);
  if (question) {
    question.setAttribute("action", url);
    pick("#dialog").replaceChildren(question);
    pick("#dialog").showModal();
  } else {
    pick("#dialog").close();
    await conclude(pick("[data-outcome]", page), form.hasAttribute("data-keep"));
  }
}

// Beside the fields that can put it right, if there are any.
function complain(form, words) {
  if (!form.matches(".card") || !form.checkVisibility()) return toast(words, true);
  const callout = document.createElement("p");
  Object.assign(callout, { className: "callout bad whole", role: "alert", textContent: words });
  form.lastElementChild.before(callout);
}

async function conclude(outcome, keepsPage) {
  const words = pick("h1", outcome).textContent;
  const next = resolve(pick("a", outcome).getAttribute("href"));
  if (!keepsPage && next.pathname !== location.pathname) {
    storage("sessionStorage", (it) => it.setItem("toast", words));
    return location.assign(next);
  }
  if (!keepsPage) {
    const row = pickAll("tbody tr").indexOf(document.activeElement.closest("tr"));
    pick("#chosen")?.reset();
    getSelection().empty();
    await update("");
    // The row that had the focus is gone, so it passes to the one that took its place.
    const successor = pickAll("tbody tr")[row]?.querySelector("button") ?? pick("main");
    if (document.activeElement === document.body) successor.focus({ preventScroll: true });
  }
  toast(words);
}

function syncTicks() {
  const [form, ticks] = [pick("#chosen"), pickAll("[form=chosen]")];
  if (!form) return;
  const [ticked, scope] = [ticks.filter((it) => it.checked).length, pick("select", form)];
  const label = ticked ? `${ticked} ticked` : "Ticked messages";
  if (scope.options[0].text !== label) scope.options[0].text = label;
  pickAll("button", form).forEach((it) => (it.disabled = !ticked && scope.value !== "all"));
  const checked = ticked === ticks.length;
  Object.assign(pick("[data-all]"), { checked, indeterminate: ticked > 0 && !checked });
}

// Events.

addEventListener("DOMContentLoaded", () => {
  root.dataset.pulse = "live";
  locate(document);
  syncTicks();
  schedule();
  // On a phone, the navigation is a strip that scrolls.
  const current = pick("[aria-current=page]");
  current?.parentElement.scrollTo(current.offsetLeft - (innerWidth - current.offsetWidth) / 2, 0);
  const words = storage("sessionStorage", (it) => it.getItem("toast"));
  storage("sessionStorage", (it) => it.removeItem("toast"));
  if (words) toast(words);
});

document.addEventListener("visibilitychange", () => schedule(0));
addEventListener("pointermove", () => (lastAim = Date.now()));

addEventListener("submit", (event) => {
  if (event.target.getAttribute("method") !== "post") return;
  event.preventDefault();
  post(event.target, event.submitter);
});

addEventListener("input", ({ target }) => {
  if (target.form?.hasAttribute("data-instant")) searchSoon(target.form);
  if (target.matches("[data-all]")) {
    pickAll("[form=chosen]").forEach((it) => (it.checked = target.checked));
  }
  syncTicks();
});

addEventListener("click", (event) => {
  // After one replay the next row is under the pointer, and a double click must not replay it too.
  if (event.detail > 1 && event.target.closest("form button")) event.preventDefault();
  if (event.target.closest("#theme")) switchTheme();
  if (event.target.closest("#pulse")) switchUpdates();
  if (event.target.closest("dialog [data-cancel]")) {
    event.preventDefault();
    pick("#dialog").close();
  }
  if (event.target.closest(".stale")) {
    event.preventDefault();
    update("");
  }
});

addEventListener("keydown", (event) => {
  const isHeldDown = event.repeat && event.key === "Enter";
  if (isHeldDown && event.target.matches("button")) event.preventDefault();
  const search = pick("[type=search]");
  const isTyping = event.target.matches?.("input:not([type=checkbox]), textarea, select");
  if (event.key !== "/" || event.ctrlKey || event.metaKey || isTyping || !search) return;
  event.preventDefault();
  search.focus();
  search.select();
});
