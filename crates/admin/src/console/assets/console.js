// Adds live updates, dialogs and a theme switch to the console's plain links and forms. This script
// builds no markup from strings: the broker renders and escapes everything that it shows.
"use strict";

const POLL_MS = 2000;
const PROGRESS_POLL_MS = 300;
const POLL_TIMEOUT_MS = 10000;
const TYPING_MS = 150;
const POINTER_IDLE_MS = 3000;
const TOAST_MS = 7000;
// This header marks a form that the script posts by itself, which does not extend the session.
const BACKGROUND = { "FerryMQ-Background": "yes" };

const root = document.documentElement;
const pick = (selector, within = document) => within.querySelector(selector);
const pickAll = (selector, within = document) => [...within.querySelectorAll(selector)];

// Calls `use` with localStorage or sessionStorage. A browser may be set to refuse storage, and the
// console then works without remembering anything.
function storage(name, use) {
  try {
    return use(window[name]);
  } catch {
    return null;
  }
}

// The theme follows the system's setting until the user switches to the other theme.

root.dataset.theme = storage("localStorage", (store) => store.getItem("theme")) ?? "";

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = next === system ? "" : next;
  storage("localStorage", (store) => store.setItem("theme", root.dataset.theme));
}

// Updating the page in place. Only nodes that differ are changed, which preserves the focus, the
// text selection and the scroll position.

let lastPointerMove = 0;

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
  const keyed = new Map([...parent.children].filter(keyOf).map((node) => [keyOf(node), node]));
  const unkeyed = [...parent.childNodes].filter((node) => !keyOf(node));
  const children = [...fresh.childNodes].map((child) => {
    const old = keyOf(child) ? keyed.get(keyOf(child)) : unkeyed.shift();
    if (old?.nodeName !== child.nodeName) return child;
    morph(old, child);
    return old;
  });
  // Rows are not reordered while the pointer is moving over them or their text is selected, so that
  // a click lands on the intended row.
  const isPointedAt = Date.now() - lastPointerMove < POINTER_IDLE_MS && parent.matches(":hover");
  if (parent.matches("tbody") && (isPointedAt || isSelected(parent))) return;
  const kept = new Set(children);
  [...parent.childNodes].filter((node) => !kept.has(node)).forEach((node) => node.remove());
  // Moving a node takes its focus away, so the focused node stays and the others move around it.
  const focused = children.findIndex((node) => node.contains(document.activeElement));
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

// Fills in the broker's host name and base URL, which only the browser knows.
function fillInLocation(page) {
  pickAll("[data-host]", page).forEach((node) => (node.textContent = location.hostname));
  pickAll("[data-base]", page).forEach((node) => (node.textContent = resolve(".").href));
}

// Resolves a relative URL. The document's base URL is not used, because it may contain a password,
// which `fetch` refuses.
const resolve = (url) => new URL(url, location.origin + location.pathname + location.search);

async function load(url, options) {
  const response = await fetch(resolve(url), options);
  // The broker answers the reload with the login page, which leads back here. A form keeps its input.
  if (response.status === 401 && options?.method !== "POST") location.reload();
  const text = await response.text();
  const isPage = response.headers.get("content-type")?.startsWith("text/html");
  const page = new DOMParser().parseFromString(isPage ? text : "", "text/html");
  fillInLocation(page);
  const reason = pick("[data-reason]", page)?.textContent ?? text;
  return { page, status: response.status, failure: response.ok ? null : reason };
}

// Live updates. Each request gets a number, and only the response to the latest one is applied.

let latestRequest = 0;
let timer;
let isPaused = false;

function schedule(delay = pick("main [data-running]") ? PROGRESS_POLL_MS : POLL_MS) {
  clearTimeout(timer);
  const isLive = pick("main").hasAttribute("data-poll");
  if (isLive && !isPaused && !document.hidden) timer = setTimeout(() => update(), delay);
}

// Replaces the whole page with the one at `url`. Without a `url`, refreshes only the `data-live`
// elements of the current page.
async function update(url) {
  clearTimeout(timer);
  const [main, request, isWhole] = [pick("main"), ++latestRequest, url !== undefined];
  const signal = AbortSignal.timeout(isWhole ? 10 * POLL_TIMEOUT_MS : POLL_TIMEOUT_MS);
  const { page, status, failure } = await load(url ?? main.dataset.poll, { signal }).catch(() => ({
    failure: "The broker is not answering.",
  }));
  if (request !== latestRequest) return;
  const isStandby = pick("[data-failure]", main) !== null;
  showStatus(isStandby && status === 503 ? null : failure);
  if (isStandby && status && status !== 503) return location.replace(resolve(""));
  if (isWhole && !failure) {
    lastPointerMove = 0;
    morph(main, pick("main", page));
  } else if (!failure) {
    for (const part of pickAll("[data-live]", main)) {
      const fresh = page.getElementById(part.id);
      if (fresh) morph(part, fresh);
    }
    main.dataset.poll = pick("main", page).dataset.poll;
  }
  syncTicks();
  // Polling stops on 401, because repeating a wrong password would trigger the login throttle.
  if (status !== 401) schedule();
}

function showStatus(failure) {
  const [away, text] = [pick("#away"), failure ? `${failure} This page is out of date.` : ""];
  if (away.textContent !== text) away.textContent = text;
  away.hidden = !failure;
  root.dataset.pulse = isPaused ? "paused" : failure ? "away" : "live";
  const pulse = pick("#pulse");
  if (pulse) pulse.textContent = isPaused ? "Paused" : failure ? "No updates" : "Live";
}

function switchUpdates() {
  isPaused = !isPaused;
  latestRequest++;
  showStatus(null);
  schedule(0);
}

let typingTimer;

function searchSoon(form) {
  clearTimeout(typingTimer);
  typingTimer = setTimeout(() => {
    const url = `${form.getAttribute("action")}?${new URLSearchParams(new FormData(form))}`;
    history.replaceState(null, "", resolve(url));
    update(url);
  }, TYPING_MS);
}

// Forms. The broker responds with a dialog, a success page or an error page. A dialog either asks a
// question or shows the progress of a job.

let toastTimer;

function toast(text, isFailure = false) {
  Object.assign(pick("#toast"), { textContent: text, className: isFailure ? "bad" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (pick("#toast").textContent = ""), TOAST_MS);
}

const send = (url, body, options) =>
  load(url, { method: "POST", body, ...options }).catch(() => ({
    failure: "The broker did not answer, so this may or may not have been done.",
  }));

async function post(form, submitter) {
  if (form.ariaBusy) return;
  const url = submitter?.getAttribute("formaction") ?? form.getAttribute("action");
  const body = new URLSearchParams(new FormData(form));
  form.ariaBusy = "true";
  const response = await send(url, body);
  form.ariaBusy = null;
  pick(".callout[role=alert]", form)?.remove();
  await showResponse(form, url, response);
}

async function showResponse(form, url, { page, failure }) {
  if (failure) return showAlert(form, failure, "bad");
  const [question, outcome] = [pick("[data-question]", page), pick("[data-outcome]", page)];
  if (question) {
    if (!question.hasAttribute("action")) question.setAttribute("action", url);
    // Opening the dialog anew moves the focus into its new content.
    pick("#dialog").close();
    pick("#dialog").replaceChildren(question);
    pick("#dialog").showModal();
    if (question.hasAttribute("data-progress")) await followProgress(question);
  } else if (outcome.hasAttribute("data-warning")) {
    showAlert(form, pick("h1", outcome).textContent, "warning");
  } else {
    form.closest("dialog")?.close();
    await showSuccess(outcome, form.hasAttribute("data-keep"));
  }
}

// Posts the form of a progress dialog until its job has ended or the dialog is closed. The broker
// holds each request for a moment, so the loop needs no timer while the broker answers.
async function followProgress(form) {
  const [url, stop] = [form.getAttribute("action"), new AbortController()];
  // Stop is the form's only button. It interrupts the current request, so that it is sent at once.
  form.addEventListener("submit", () => stop.abort());
  for (;;) {
    const [body, isStopping] = [new URLSearchParams(new FormData(form)), stop.signal.aborted];
    if (isStopping) body.set("stop", "yes");
    const options = isStopping ? {} : { headers: BACKGROUND, signal: stop.signal };
    const response = await send(url, body, options);
    if (stop.signal.aborted && !isStopping) continue;
    const next = !response.failure && pick("[data-question]", response.page);
    const isOpen = form.checkVisibility();
    if (next && !isOpen) return schedule(0);
    if (response.failure && isOpen) {
      if (response.status) return showEndOfProgress(form, response.failure);
      showAlert(form, "The broker is not answering, so this progress is out of date.", "warning");
      await new Promise((resume) => setTimeout(resume, POLL_MS));
    } else if (next && next.hasAttribute("data-progress")) {
      morphChildren(form, next);
    } else {
      form.closest("dialog")?.close();
      return showResponse(form, url, response);
    }
  }
}

// Leaves the reason why a job was cut short in its dialog. The user may not be watching a long job,
// and would miss a toast.
function showEndOfProgress(form, failure) {
  pickAll("[data-running], p, button", form).forEach((node) => node.remove());
  form.ariaBusy = null;
  showAlert(form, failure, "bad");
  pick("[data-cancel]", form).focus();
}

// Shows an error or a warning inside the form if it has fields that the user can correct, and
// otherwise as a toast.
function showAlert(form, text, tone) {
  if (!form.matches(".card") || !form.checkVisibility()) return toast(text, true);
  const callout = document.createElement("p");
  Object.assign(callout, { className: `callout ${tone} whole`, role: "alert", textContent: text });
  pick(".callout[role=alert]", form)?.remove();
  form.lastElementChild.before(callout);
  // The toast of an earlier success would contradict the alert.
  toast("");
}

async function showSuccess(outcome, keepsPage) {
  const text = pick("h1", outcome).textContent;
  const next = resolve(pick("a", outcome).getAttribute("href"));
  if (!keepsPage && next.pathname !== location.pathname) {
    storage("sessionStorage", (store) => store.setItem("toast", text));
    return location.assign(next);
  }
  if (!keepsPage) {
    const row = pickAll("tbody tr").indexOf(document.activeElement.closest("tr"));
    pick("#chosen")?.reset();
    getSelection().empty();
    await update("");
    // If the focused row is gone, the focus moves to the row that took its place.
    const successor = pickAll("tbody tr")[row]?.querySelector("button") ?? pick("main");
    if (document.activeElement === document.body) successor.focus({ preventScroll: true });
  }
  toast(text);
}

const pickTicks = () => pickAll("[form=chosen][type=checkbox]");

function syncTicks() {
  const [form, ticks] = [pick("#chosen"), pickTicks()];
  if (ticks.length === 0) return;
  const [ticked, scope] = [ticks.filter((box) => box.checked).length, pick("select", form)];
  const label = ticked ? `${ticked} ticked` : "Ticked messages";
  if (scope.options[0].text !== label) scope.options[0].text = label;
  pickAll("button", form).forEach((button) => (button.disabled = !ticked && scope.value !== "all"));
  const checked = ticked === ticks.length;
  Object.assign(pick("[data-all]"), { checked, indeterminate: ticked > 0 && !checked });
}

// Event listeners.

addEventListener("DOMContentLoaded", () => {
  root.dataset.pulse = "live";
  fillInLocation(document);
  syncTicks();
  schedule();
  // On a phone the navigation scrolls sideways, so the current entry is scrolled into view.
  const current = pick("[aria-current=page]");
  current?.parentElement.scrollTo(current.offsetLeft - (innerWidth - current.offsetWidth) / 2, 0);
  const text = storage("sessionStorage", (store) => store.getItem("toast"));
  storage("sessionStorage", (store) => store.removeItem("toast"));
  if (text) toast(text);
});

document.addEventListener("visibilitychange", () => schedule(0));
addEventListener("pointermove", () => (lastPointerMove = Date.now()));

addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  if (form.getAttribute("method") !== "post" || (submitter ?? form).closest("[data-navigates]")) return;
  event.preventDefault();
  // A progress dialog is posted by `followProgress`.
  if (form.hasAttribute("data-progress")) form.ariaBusy = "true";
  else post(form, submitter);
});

addEventListener("input", ({ target }) => {
  if (target.form?.hasAttribute("data-instant")) searchSoon(target.form);
  if (target.matches("[data-all]")) {
    pickTicks().forEach((box) => (box.checked = target.checked));
  }
  syncTicks();
});

addEventListener("click", (event) => {
  // After a replay the next row moves under the pointer, so the second click of a double click is
  // ignored.
  if (event.detail > 1 && event.target.closest("form button")) event.preventDefault();
  if (event.target.closest("#theme")) switchTheme();
  if (event.target.closest("#pulse")) switchUpdates();
  if (event.target.closest("dialog [data-cancel]")) {
    event.preventDefault();
    pick("#dialog").close();
  }
  const link = event.target.closest(".stale, [data-update]");
  if (link) {
    event.preventDefault();
    update(link.matches(".stale") ? "" : link.getAttribute("href"));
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
