"""Tiny ELMos, and what TensorFlow's own LSTM cells, which bilm-tf is made of, compute from them."""

import copy
import json
import re

import numpy as np

from tools import random_elmo

_TINY = {
    "char_cnn": {
        "activation": "relu",
        "embedding": {"dim": 4},
        "filters": [[1, 4], [2, 6], [4, 10]],
        "max_characters_per_token": 16,
        "n_characters": 262,
        "n_highway": 2,
    },
    # Low enough to bite.
    "lstm": {"cell_clip": 0.6, "proj_clip": 0.3, "dim": 12, "projection_dim": 8},
}


def tiny_options(char_cnn=(), lstm=()):
    options = copy.deepcopy(_TINY)
    options["char_cnn"].update(char_cnn)
    options["lstm"].update({"n_layers": 2, "use_skip_connections": True} | dict(lstm))
    return options


def tiny_elmo(directory, seed=0, **changes):
    options = tiny_options(**changes)
    return random_elmo.write(directory, options, random_elmo.random_weights(options, seed))


def _character_ids(sentence, length):
    markers = {"<S>": [256], "</S>": [257]}
    words = [markers.get(word, word.encode())[: length - 2] for word in ["<S>", *sentence.split(), "</S>"]]
    return [[258, *word, 259] + [260] * (length - 2 - len(word)) for word in words]


def training_checkpoint(directory, options, sentence, step=7):
    """Saves a graph with bilm-tf's training scopes and optimizer. Returns its top layer for `sentence`."""
    import tensorflow as tf
    from tensorflow.python.keras.layers.legacy_rnn import rnn_cell_impl as cells

    tf1, words, lstm = tf.compat.v1, options["char_cnn"], options["lstm"]
    weights, size = random_elmo.random_weights(options), lstm["projection_dim"]

    def variable(name):
        return tf1.get_variable(name, initializer=weights[name])

    def dense(x, scope, name):
        return x @ variable(f"{scope}/W_{name}") + variable(f"{scope}/b_{name}")

    def cell(layer):
        projection = {"num_proj": size} if size < lstm["dim"] else {}
        plain = cells.LSTMCell(
            lstm["dim"], cell_clip=lstm["cell_clip"], proj_clip=lstm["proj_clip"], **projection
        )
        return cells.ResidualWrapper(plain) if layer and lstm["use_skip_connections"] else plain

    with tf.Graph().as_default(), tf1.Session() as session:
        tf1.set_random_seed(0)
        with tf1.variable_scope("lm"):
            x = tf.gather(
                variable("char_embed"), [_character_ids(sentence, words["max_characters_per_token"])]
            )
            found = [
                tf.nn.conv2d(x, variable(f"CNN/W_cnn_{index}"), 1, "VALID") + variable(f"CNN/b_cnn_{index}")
                for index in range(len(words["filters"]))
            ]
            x = getattr(tf.nn, words["activation"])(tf.concat([tf.reduce_max(f[0], 1) for f in found], 1))
            for scope in (f"CNN_high_{index}" for index in range(words["n_highway"])):
                gate = tf.sigmoid(dense(x, scope, "carry"))
                x = gate * tf.nn.relu(dense(x, scope, "transform")) + (1 - gate) * x
            x = dense(x, "CNN_proj", "proj") if "CNN_proj/W_proj" in weights else x
            tops = []
            for direction, order in enumerate((1, -1)):
                stack = [cell(layer) for layer in range(lstm["n_layers"])]
                with tf1.variable_scope(f"RNN_{direction}"):
                    outputs, _ = tf1.nn.static_rnn(
                        cells.MultiRNNCell(stack) if stack[1:] else stack[0],
                        tf.unstack(x[:, None])[::order],
                        dtype=tf.float32,
                    )
                tops.append(tf.concat(outputs[::order], 0))
            top = tf.concat(tops, 1)[1:-1]
            loss = tf.reduce_sum(tops[0][:1] @ tf1.get_variable("softmax/W", [size, 5]))
        tf1.get_variable("train_perplexity", [], trainable=False)
        tf1.train.AdagradOptimizer(0.2).minimize(loss, tf1.train.get_or_create_global_step())
        session.run(tf1.global_variables_initializer())
        directory.mkdir(parents=True, exist_ok=True)
        tf1.train.Saver().save(session, str(directory / "model.ckpt"), step, write_meta_graph=False)
        (directory / "options.json").write_text(
            re.sub("262", "261", json.dumps(options | {"bidirectional": True}))
        )
        return np.asarray(session.run(top))
