'use strict';
{
  const {widget, disagreements, zScore, confidence, minAnswersPerClass} = JSON.parse(
    document.getElementById('spot-data').textContent);
  const names = JSON.parse(document.getElementById('spot-names').textContent);
  const VERDICTS = {
    adapted: {sentence: `The ${names.adapted} is better`, style: 'up'},
    source: {sentence: `The ${names.source} is better`, style: 'down'},
    close: {sentence: 'Too close to tell', style: ''},
  };

  const formatChange = value => (value < 0 ? '−' : '+') + Math.abs(value).toFixed(1);

  /** Returns how often each model is correct, among the answers that `isCounted` accepts. */
  const countCorrect = (answers, isCounted) => ['adapted', 'source'].map(
    model => answers.filter((answer, index) => isCounted(answer) && answer === disagreements[index][model]).length);

  /** Returns the change in mIoU that each answer with a class implies. */
  const getEstimates = answers => answers.flatMap((answer, index) => {
    const {adapted, source, estimates} = disagreements[index];
    if (answer === UNANSWERED || answer === CANT_TELL) return [];
    return estimates[answer === adapted ? 0 : answer === source ? 1 : 2];
  });

  const renderVerdict = ({answers, answeredCount, isAtEnd}) => {
    const estimates = getEstimates(answers);
    const mean = estimates.reduce((sum, estimate) => sum + estimate, 0) / estimates.length;
    const margin = zScore * Math.hypot(...estimates) / estimates.length;
    const verdictKey = mean > margin ? 'adapted' : mean < -margin ? 'source' : 'close';
    const verdict = VERDICTS[verdictKey];
    const isUnfinished = answeredCount < answers.length;
    const heading = document.getElementById('spot-verdict');
    heading.textContent = answeredCount ? verdict.sentence + (isUnfinished ? ', so far' : '') : 'No answers yet';
    heading.className = verdict.style;
    const action = document.getElementById('spot-action');
    action.innerHTML = answeredCount ? document.getElementById(`spot-action-${verdictKey}`).innerHTML : '';

    // The report's header repeats the result, in place of its own next step.
    const summary = document.getElementById('spot-summary');
    const title = Object.assign(document.createElement('b'), {textContent: `Spot check: ${heading.textContent}. `});
    summary.replaceChildren(title, ...action.cloneNode(true).childNodes);
    summary.hidden = !answeredCount || (isUnfinished && !isAtEnd);
    document.getElementById('next-step').hidden = !summary.hidden;

    const sentences = [];
    if (estimates.length) {
      const [adapted, source] = countCorrect(answers, () => true);
      sentences.push(
        `The estimated change in mIoU is ${formatChange(mean)}`,
        `(${confidence}% interval: ${formatChange(mean - margin)} to ${formatChange(mean + margin)}).`,
        `The ${names.adapted} is right at ${adapted} pixel(s) and the ${names.source} at ${source}.`);
    }
    if (isUnfinished) sentences.push('Answer them all: stopping at a result you like makes it less reliable.');
    document.getElementById('spot-counts').textContent = sentences.join(' ');
  };

  const renderClassTable = answers => {
    const table = document.getElementById('spot-classes');
    const [body] = table.tBodies;
    body.replaceChildren();
    widget.classes.forEach((name, index) => {
      const [adapted, source] = countCorrect(answers, answer => answer === index);
      if (adapted + source < minAnswersPerClass) return;
      const row = body.insertRow();
      for (const text of [name, adapted, source]) row.insertCell().textContent = text;
    });
    table.hidden = !body.rows.length;
  };

  new QuestionWidget(document.querySelector('#spot-check .question-widget'), widget, {
    onChange(state) {
      renderVerdict(state);
      renderClassTable(state.answers);
    },
  });
}
