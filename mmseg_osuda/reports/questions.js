'use strict';
{
  const data = JSON.parse(document.getElementById('widget-data').textContent);
  const previous = JSON.parse(document.getElementById('previous-answers').textContent);
  const status = document.getElementById('save-status');

  const widget = new QuestionWidget(document.querySelector('.question-widget'), data, {
    keyTarget: document,
    onChange() {
      const count = previous.points.length;
      status.textContent = count ? `The file will include ${count} earlier answer(s).` : '';
    },
  });

  document.getElementById('save').onclick = () => {
    const points = [...previous.points];
    widget.answers.forEach((answer, index) => {
      if (answer === UNANSWERED) return;
      points.push({...data.questions[index].point, class: answer === CANT_TELL ? null : data.classes[answer]});
    });
    const text = JSON.stringify({...previous, points}, null, 1) + '\n';
    const href = URL.createObjectURL(new Blob([text], {type: 'application/json'}));
    Object.assign(document.createElement('a'), {href, download: 'answers.json'}).click();
    status.textContent = `${points.length} answer(s) sent to your downloads.`;
  };
}
