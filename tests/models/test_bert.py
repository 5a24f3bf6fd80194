import dataclasses
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode

from megatrain.models.bert import Bert, BertForMaskedWords, BertForSpans, BertShape, Tokens
from megatrain.models.bert_names import hugging_face_names

SHAPE = BertShape(50, 16, 2, 4, 24, 12, 2, 0.1, 0.1, 1e-3, 0.02)
LENGTHS = [(7, 7, 7), (5, 9, 9, 1, 5)]


def twins(ours, theirs):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.BertConfig(**dataclasses.asdict(SHAPE))
    ours, theirs = (
        ours(SHAPE).double().eval(),
        getattr(transformers, theirs)(config).double().eval(),
    )
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.normal_(std=0.5)
        for name, parameter in ours.named_parameters():
            parameter.copy_(torch.cat([theirs.get_parameter(n) for n in hugging_face_names(name)]))
    assert sum(map(torch.numel, ours.parameters())) == sum(map(torch.numel, theirs.parameters()))
    return ours, theirs


def inputs(lengths):
    ids = [torch.randint(1, SHAPE.vocab_size, (length,)) for length in lengths]
    segments = [torch.randint(2, (length,)) for length in lengths]
    padded = {"input_ids": pad_sequence(ids, True), "token_type_ids": pad_sequence(segments, True)}
    return Tokens.pack(ids, segments), padded | {"attention_mask": padded["input_ids"] > 0}


def assert_same_training(ours, our_loss, theirs, their_loss):
    torch.testing.assert_close(our_loss, their_loss, rtol=0, atol=1e-10)
    (our_loss + their_loss).backward()
    for name, parameter in ours.named_parameters():
        expected = torch.cat([theirs.get_parameter(n).grad for n in hugging_face_names(name)])
        torch.testing.assert_close(parameter.grad, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("lengths", LENGTHS)
def test_masked_words_equal_hugging_faces_on_the_padded_batch(lengths):
    ours, theirs = twins(BertForMaskedWords, "BertForMaskedLM")
    tokens, padded = inputs(lengths)
    masked, labels = torch.tensor([0, 4, 8, 20]), torch.tensor([3, 49, 7, 1])
    every_label = torch.full_like(tokens.ids, -100).index_put((masked,), labels)
    their_loss = theirs(**padded, labels=pad_sequence(every_label.split(lengths), True, -100)).loss
    assert_same_training(ours, F.cross_entropy(ours(tokens, masked), labels), theirs, their_loss)


@pytest.mark.parametrize("lengths", LENGTHS)
def test_spans_equal_hugging_faces_with_padding_logits_masked(lengths):
    ours, theirs = twins(BertForSpans, "BertForQuestionAnswering")
    tokens, padded = inputs(lengths)
    spans = torch.stack([torch.randint(length, (2,)) for length in lengths])
    start, end = (
        x.masked_fill(~padded["attention_mask"], -torch.inf) for x in theirs(**padded)[:2]
    )
    their_loss = (F.cross_entropy(start, spans[:, 0]) + F.cross_entropy(end, spans[:, 1])) / 2
    assert_same_training(ours, F.cross_entropy(ours(tokens), spans), theirs, their_loss)


@pytest.mark.parametrize(("training", "rate"), [(True, 0.1), (False, 0.0)])
def test_equal_lengths_take_one_unmasked_attention_call_a_layer(training, rate):
    with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as f:
        Bert(SHAPE).train(training)(inputs((7, 7, 7))[0])
    calls = [(call.args[0].shape, call.kwargs) for call in f.call_args_list]
    options = {"attn_mask": None, "dropout_p": rate, "is_causal": False, "enable_gqa": False}
    assert calls == [((3, 4, 7, 4), options)] * SHAPE.num_hidden_layers


def test_the_flop_count_is_torchs_on_the_real_tokens():
    tokens, _ = inputs(LENGTHS[1])
    with FlopCounterMode(display=False) as counter:
        Bert(SHAPE)(tokens).sum().backward()
    assert SHAPE.encoder_flops(tokens.lengths) == counter.get_total_flops()
