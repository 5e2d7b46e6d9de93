'use strict';

// One answer for each question: a class index, CANT_TELL or UNANSWERED.
const CANT_TELL = -1;
const UNANSWERED = null;

// With more classes than keys, typing searches instead.
const CLASS_KEYS = [...'1234567890abcdefghijklmnopqrstuvwxyz'];
const ZOOM_FACTOR = 4;

/** Persists one page's answers and position in localStorage, if the browser allows it. */
class AnswerStore {
  constructor({pageId, questions, classes}) {
    this.answersKey = `mmseg-osuda/${pageId}/answers`;
    this.positionKey = `mmseg-osuda/${pageId}/position`;
    this.questionCount = questions.length;
    this.classCount = classes.length;
  }

  loadAnswers() {
    const isAnswer = answer =>
      answer === UNANSWERED || (Number.isInteger(answer) && answer >= CANT_TELL && answer < this.classCount);
    const answers = this.readValue(this.answersKey);
    const isValid = Array.isArray(answers) && answers.length === this.questionCount && answers.every(isAnswer);
    return isValid ? answers : Array(this.questionCount).fill(UNANSWERED);
  }

  loadPosition() {
    const position = this.readValue(this.positionKey);
    return Number.isInteger(position) && position >= 0 && position <= this.questionCount ? position : 0;
  }

  /** Returns whether the write succeeded. */
  saveAnswers(answers) {
    return this.writeValue(this.answersKey, answers);
  }

  savePosition(position) {
    this.writeValue(this.positionKey, position);
  }

  readValue(key) {
    try {
      return JSON.parse(localStorage.getItem(key));
    } catch {
      return null;  // Storage is blocked, or its value is not JSON.
    }
  }

  writeValue(key, value) {
    try {
      localStorage.setItem(key, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  }
}

/** Draws the region `view` of an image in `frame`, from `crop`, and marks `point`. All are in full-size pixels. */
function drawView(frame, view, crop, point) {
  const toWidthPercent = pixels => `${100 * pixels / view.width}%`;
  const toHeightPercent = pixels => `${100 * pixels / view.height}%`;
  const [image, marker] = frame.children;
  frame.style.setProperty('--aspect', view.width / view.height);
  frame.style.setProperty('--pixel', toWidthPercent(1));
  image.src = crop.url;
  Object.assign(image.style, {
    left: toWidthPercent(crop.left - view.left),
    top: toHeightPercent(crop.top - view.top),
    width: toWidthPercent(crop.width),
    height: toHeightPercent(crop.height),
  });
  marker.style.left = toWidthPercent(point.x + 0.5 - view.left);
  marker.style.top = toHeightPercent(point.y + 0.5 - view.top);
}

/** Returns the class index for a key event, or -1. For a non-Latin letter, the physical key (`event.code`) is used. */
function getClassIndex(event) {
  const index = CLASS_KEYS.indexOf(event.key.toLowerCase());
  if (index >= 0 || !/^\p{L}$/u.test(event.key)) return index;
  return CLASS_KEYS.indexOf(event.code.replace(/^(Key|Digit)/, '').toLowerCase());
}

class QuestionWidget {
  /**
   * `data` comes from `build_widget_data` in question_page.py. `keyTarget` gets the key listener.
   * `onChange` is called with this widget initially, and after every change of the answers or the position.
   */
  constructor(root, data, {keyTarget = root, onChange}) {
    Object.assign(this, {root, data, onChange});
    this.parts = Object.fromEntries([...root.querySelectorAll('[data-part]')].map(part => [part.dataset.part, part]));
    this.hasSearch = data.classes.length > CLASS_KEYS.length;
    this.classButtons = data.classes.map((className, index) => this.createClassButton(className, index));
    this.isZoomed = false;
    this.brightening = {dark: true, light: false};  // A toggle applies to every close-up of the same type.
    this.lastAnsweredPosition = null;
    this.store = new AnswerStore(data);
    this.answers = this.store.loadAnswers();
    this.position = this.store.loadPosition();

    root.classList.toggle('question-searching', this.hasSearch);
    this.parts.search.hidden = !this.hasSearch;
    this.parts.search.oninput = () => this.renderClassList();
    this.parts.back.onclick = () => this.moveTo(this.position - 1);
    this.parts.skip.onclick = () => this.moveTo(this.position + 1);
    this.parts.resume.onclick = () => this.moveTo(this.answers.indexOf(UNANSWERED));
    this.parts.cantTell.onclick = event => this.handleAnswerClick(event, CANT_TELL);
    this.parts.zoom.onclick = () => this.toggleZoom();
    this.parts.brighten.onclick = () => this.toggleBrightening();
    this.parts.clear.onclick = () => this.clearAnswers();
    keyTarget.addEventListener('keydown', event => this.handleKey(event));
    // Without this, the same page in a second tab would overwrite the answers given in the first.
    addEventListener('storage', event => {
      if (event.key === this.store.answersKey) this.reloadAnswers();
    });

    this.renderClassList();
    this.render();
    onChange(this);
  }

  get isAtEnd() {
    return this.position === this.answers.length;
  }

  get answeredCount() {
    return this.answers.filter(answer => answer !== UNANSWERED).length;
  }

  get closeUpType() {
    return this.data.questions[this.position]?.closeUp.isDark ? 'dark' : 'light';
  }

  createClassButton(className, index) {
    const button = Object.assign(document.createElement('button'), {type: 'button'});
    if (!this.hasSearch) button.append(Object.assign(document.createElement('kbd'), {textContent: CLASS_KEYS[index]}));
    button.append(className);
    button.onclick = event => this.handleAnswerClick(event, index);
    return button;
  }

  handleAnswerClick(event, answer) {
    // `detail` is the click count. The second click of a double click would answer the next question unseen.
    if (event.detail <= 1) this.submitAnswer(answer);
  }

  submitAnswer(answer) {
    if (this.isAtEnd) return;
    this.answers[this.position] = answer;
    this.lastAnsweredPosition = this.position;
    this.parts.storageWarning.hidden = this.store.saveAnswers(this.answers);
    this.moveTo(this.position + 1);
  }

  clearAnswers() {
    if (!confirm(`Clear the ${this.answeredCount} answer(s) given on this page?`)) return;
    this.store.saveAnswers(this.answers.fill(UNANSWERED));
    this.moveTo(0);
  }

  reloadAnswers() {
    this.answers = this.store.loadAnswers();
    this.render();
    this.onChange(this);
  }

  moveTo(position) {
    this.position = Math.max(0, Math.min(position, this.answers.length));
    this.store.savePosition(this.position);
    this.root.focus({preventScroll: true});  // A button that is about to be disabled would lose the focus.
    if (this.parts.search.value) this.clearSearch();
    this.render();
    this.onChange(this);
  }

  clearSearch() {
    this.parts.search.value = '';
    this.renderClassList();
  }

  toggleZoom() {
    this.isZoomed = !this.isZoomed;
    this.render();
  }

  toggleBrightening() {
    this.brightening[this.closeUpType] = !this.brightening[this.closeUpType];
    this.render();
  }

  handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    const action = this.parts.search.value ? this.getSearchAction(event) : this.getQuestionAction(event);
    if (action) {
      event.preventDefault();
      // Key repeat may navigate, but must not submit answers.
      if (!event.repeat || event.key.startsWith('Arrow')) action();
    } else if (this.hasSearch && /^\S$/u.test(event.key)) {
      this.parts.search.focus();  // The character is then typed into the search field.
    }
  }

  getQuestionAction(event) {
    switch (event.key) {
      case 'ArrowLeft': return () => this.moveTo(this.position - 1);
      case 'ArrowRight': return () => this.moveTo(this.position + 1);
      case '?': return () => this.submitAnswer(CANT_TELL);
      case '+': return () => this.toggleZoom();
      case '*': return () => this.toggleBrightening();
    }
    const index = this.hasSearch ? -1 : getClassIndex(event);
    return index >= 0 && index < this.classButtons.length ? () => this.submitAnswer(index) : null;
  }

  getSearchAction(event) {
    if (event.key === 'Escape') return () => this.clearSearch();  // Firefox's search field does not do this itself.
    if (event.target !== this.parts.search || !this.searchResults.length) return null;
    switch (event.key) {
      case 'ArrowUp': return () => this.highlightResult(this.highlightIndex - 1);
      case 'ArrowDown': return () => this.highlightResult(this.highlightIndex + 1);
      case 'Enter': return () => this.submitAnswer(this.searchResults[this.highlightIndex]);
      default: return null;
    }
  }

  renderClassList() {
    this.searchResults = searchNames(this.data.classes, this.parts.search.value);
    const buttons = this.searchResults.map(index => this.classButtons[index]);
    this.parts.classes.replaceChildren(...(buttons.length ? buttons : ['No such class.']));
    this.highlightResult(0);
  }

  /** Highlights the search result that Enter selects. */
  highlightResult(index) {
    this.highlightIndex = Math.max(0, Math.min(index, this.searchResults.length - 1));
    const highlighted = this.parts.search.value ? this.classButtons[this.searchResults[this.highlightIndex]] : null;
    for (const button of this.classButtons) button.classList.toggle('question-candidate', button === highlighted);
    highlighted?.scrollIntoView({block: 'nearest'});
  }

  render() {
    const {parts, answers, position, isAtEnd, answeredCount} = this;
    const unansweredCount = answers.length - answeredCount;
    parts.position.textContent = isAtEnd ? 'End' : `Question ${position + 1}: what is at the centre of the ring?`;
    parts.count.textContent = `${answeredCount} of ${answers.length} answered`;
    Object.assign(parts.progress, {max: answers.length, value: answeredCount});

    parts.views.hidden = parts.name.hidden = isAtEnd;
    parts.end.hidden = !isAtEnd;
    parts.endText.textContent = unansweredCount ? `${unansweredCount} still unanswered` : 'All answered';
    parts.resume.hidden = !unansweredCount;

    parts.back.disabled = position === 0;
    parts.clear.disabled = !answeredCount;
    for (const control of [parts.skip, parts.cantTell, parts.zoom, parts.brighten, parts.search, ...this.classButtons]) {
      control.disabled = isAtEnd;
    }
    parts.zoom.setAttribute('aria-pressed', this.isZoomed);
    parts.brighten.setAttribute('aria-pressed', this.brightening[this.closeUpType]);
    parts.cantTell.setAttribute('aria-pressed', answers[position] === CANT_TELL);
    this.classButtons.forEach((button, index) => button.setAttribute('aria-pressed', answers[position] === index));
    if (!isAtEnd) this.renderQuestion(this.data.questions[position], answers[position]);
    this.renderLastAnswer();
  }

  renderLastAnswer() {
    const answer = this.answers[this.lastAnsweredPosition] ?? UNANSWERED;
    const name = answer === CANT_TELL ? 'Can’t tell' : this.data.classes[answer];
    const text = answer === UNANSWERED ? '' : `Last answer: ${name} (question ${this.lastAnsweredPosition + 1})`;
    this.parts.lastAnswer.textContent = this.parts.lastAnswer.title = text;
  }

  renderQuestion({point, displayedPoint, closeUp, overviewIndex}, answer) {
    const radius = this.isZoomed ? Math.ceil(closeUp.radius / ZOOM_FACTOR) : closeUp.radius;
    const side = 2 * radius + 1;
    const closeUpView = {left: displayedPoint.x - radius, top: displayedPoint.y - radius, width: side, height: side};
    drawView(this.parts.closeUp, closeUpView, closeUp, displayedPoint);
    const overview = {...this.data.overviews[overviewIndex], left: 0, top: 0};
    drawView(this.parts.overview, overview, overview, displayedPoint);
    for (const channel of this.parts.gamma.children) channel.setAttribute('exponent', closeUp.gamma);
    this.parts.views.classList.toggle('question-brightened', this.brightening[this.closeUpType]);
    this.parts.name.textContent = this.parts.name.title = `${point.image} (${point.x}, ${point.y})`;
    this.classButtons[answer]?.scrollIntoView({block: 'nearest'});
  }
}
