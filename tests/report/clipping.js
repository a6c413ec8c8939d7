// Return the text of each element that overflows: the page, a card, or a label outside its plot.
() => {
  const boxes = [document.documentElement, ...document.querySelectorAll(".card")];
  const overflowing = boxes.filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.innerText.slice(0, 40));
  const clipped = [...document.querySelectorAll(".main-svg text")].filter(text => {
    const textRect = text.getBoundingClientRect(), plotRect = text.closest(".main-svg").getBoundingClientRect();
    return textRect.width > 0 && Math.max(plotRect.left - textRect.left, textRect.right - plotRect.right, plotRect.top - textRect.top, textRect.bottom - plotRect.bottom) > 1;
  });
  return [...overflowing, ...clipped.map(text => text.textContent)];
}
